"""What a tensor's name says about it, and choosing names by pattern."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from workbench.core.errors import InputError, no_match

Patterns = str | Sequence[str]

# The first match wins.
_KINDS = {
    "embedding": r"embed_tokens|(^|\.)(wte|wpe|\w+_embd|embed_in|embed_positions"
    r"|(\w+_)?embeddings?|shared)\.weight$",
    "head": r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$",
    "router": r"router|ffn_gate_inp|(mlp|moe)\.gate\.weight$",
    "attention": r"attn|[aA]ttention",
    "feed-forward": r"mlp|ffn|feed_forward|moe|expert|\.fc\d\.|\.intermediate\.|\.output\.dense\.",
}


def kind_of(name: str) -> str:
    """Classify a tensor by its name.

    >>> [kind_of(name) for name in ("wte.weight", "blk.0.attn_output.weight", "w")]
    ['embedding', 'attention', 'other']
    """
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, name)), "other")


def layer_and_role(name: str) -> tuple[int | None, str]:
    """Split a tensor's name into its layer's number and the rest.

    >>> layer_and_role("model.layers.12.mlp.up_proj.weight")
    (12, 'mlp.up_proj')
    """
    numbered = re.search(r"(?:^|\.)([0-9]{1,6})\.(.+)", name)
    layer, rest = (int(numbered[1]), numbered[2]) if numbered else (None, name)
    return layer, rest.replace(".weight", "")


def without_expert(name: str) -> str:
    """Return the name that the experts of one stack share, however they are stored.

    >>> [without_expert(n) for n in ("moe.up.weight.expert_3", "mlp.experts.3.up.weight")]
    ['moe.up.weight', 'mlp.experts.*.up.weight']
    """
    return re.sub(r"(?<=experts\.)\d+(?=\.)", "*", re.sub(r"\.expert_\d+$", "", name))


def unwrapped(name: str) -> str:
    """Strip what torch.compile and DistributedDataParallel add to a name.

    >>> unwrapped("module._orig_mod.model.norm.weight")
    'model.norm.weight'
    """
    return name.replace("_orig_mod.", "").removeprefix("module.")


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts layer 2 before layer 10."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def match(names: Sequence[str], patterns: Patterns, source: str) -> list[str]:
    """Return the names that hold any shell pattern as a run of whole dotted parts.

    >>> match(["h.1.mlp.weight", "h.10.mlp.weight", "h.1.attn.weight"], "h.1", "a model")
    ['h.1.mlp.weight', 'h.1.attn.weight']
    """
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    wanted: list[Any] = [patterns] if is_one else list(patterns)
    if not wanted or wanted == [""]:
        raise InputError(f"{source}: the selection is empty")
    if wrong := [type(each).__name__ for each in wanted if not isinstance(each, str)]:
        raise InputError(f'{source}: select matrices by name, such as "layers.1"; got {wrong[0]}')
    chosen: set[str] = set()
    for pattern in wanted:
        found = [name for name in names if fits(name, pattern)]
        if not found:
            raise no_match(names, pattern, source)
        chosen.update(found)
    return [name for name in names if name in chosen]
