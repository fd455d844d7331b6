"""The query, key and value parts of a fused matrix, which a selection may name."""

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from workbench.checkpoints.names import Patterns, match
from workbench.checkpoints.tensors import Catalog

PARTS = ("query", "key", "value")
# No name or shape shows the order of the rows, so the families must be listed.
_ONE_AFTER_ANOTHER = ("gpt2", "mpt", "phi3")
_BY_HEAD = ("bloom", "falcon", "gpt_neox", "persimmon")

Split = tuple[int, ...]  # the rows of each part in one run of them; the runs repeat


def fused(catalog: Catalog) -> dict[str, Split]:
    """Return each fused matrix, with how its rows split."""
    family, found = catalog.config.get("model_type"), dict[str, Split]()
    heads = catalog.size("num_attention_heads", "n_head", "n_heads")
    for name, info in (
        catalog.matrices.items() if family in (*_ONE_AFTER_ANOTHER, *_BY_HEAD) else ()
    ):
        if re.search(r"\.(c_attn|query_key_value|qkv_proj|Wqkv)\.weight$", name):
            width = catalog.size("head_dim") or info.shape[1] // heads
            keys = (info.shape[0] - heads * width) // 2
            runs = keys // width if family in _BY_HEAD else 1
            found[name] = heads * width // runs, keys // runs, keys // runs
    return found


def part_names(matrix: str) -> list[str]:
    """Name the parts of a fused matrix.

    >>> part_names("h.0.attn.c_attn.weight")[1]
    'h.0.attn.c_attn.key'
    """
    return [f"{matrix.removesuffix('.weight')}.{part}" for part in PARTS]


def whole_of(catalog: Catalog, name: str) -> str:
    """Return the matrix that a selected name is, or is a part of."""
    return name if name in catalog.matrices else f"{name.rpartition('.')[0]}.weight"


def part_rows(split: Split, outputs: int) -> list[Tensor]:
    """Return the rows of each part.

    >>> [rows.tolist() for rows in part_rows((2, 1, 1), 8)]
    [[0, 1, 4, 5], [2, 6], [3, 7]]
    """
    return [part.flatten() for part in torch.arange(outputs).view(-1, sum(split)).split(split, 1)]


def select_parts(catalog: Catalog, patterns: Patterns | None) -> list[str]:
    """Select as `Catalog.select` does, but give parts for a pattern that ends in one's name."""
    if isinstance(patterns, str) or not isinstance(patterns, Iterable):
        listed = [patterns]
    else:
        patterns = listed = list(patterns)  # type: ignore[assignment]
    named = [p for p in listed if isinstance(p, str) and p.rpartition(".")[2] in PARTS]
    if not named or not (parts := [part for name in fused(catalog) for part in part_names(name)]):
        return catalog.select(patterns)
    rest = [pattern for pattern in listed if pattern and pattern not in named]
    return [*(catalog.select(rest) if rest else ()), *match(parts, named, catalog.name)]


def matching(catalog: Catalog, pattern: str) -> list[str]:
    """Return the matrices or parts that a pattern selects. A whole name needs no search."""
    is_whole = isinstance(pattern, str) and pattern in catalog.matrices
    return [pattern] if is_whole else select_parts(catalog, pattern)
