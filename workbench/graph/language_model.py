"""The graph's methods beyond the forward pass: generating, tracing, and making changed copies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.rows import Transform
from workbench.checkpoints.tokenizers import has_tokenizer, load_tokenizer
from workbench.core import display
from workbench.core.errors import InputError, check_count
from workbench.core.progress import progress
from workbench.graph.config import Config, Shapes
from workbench.graph.trace import Editor, Edits, Trace, points_matching

M = TypeVar("M", bound=nn.Module)
Tensors = Mapping[str, Tensor]

_TABLE, _HEAD = "token_embd.weight", "output.weight"


@dataclass
class Origin:
    """The checkpoint that a graph was loaded from, its config then, and each tensor's transform."""

    checkpoint: Checkpoint | None = None
    config: Config | None = None
    transforms: Mapping[str, Transform] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else "a Step35 model"

    @cached_property
    def stored_bits(self) -> float | None:
        return self.checkpoint.bits_per_weight if self.checkpoint else None

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.checkpoint and has_tokenizer(self.checkpoint))

    @cached_property
    def tokenizer(self) -> Any:
        if not (self.checkpoint and self.has_tokenizer):
            raise InputError(f"{self.name}: has no tokenizer; give it token ids")
        return load_tokenizer(self.checkpoint)


@dataclass
class Cache:
    """Keys and values of the `length` tokens already read. Each run that is given it adds to it."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, repr=False)


class LanguageModel(display.Result, nn.Module):
    """All of `Step35` but its layers and its forward pass."""

    def __init__(self, config: Config, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        _check_shapes(untied_shapes(config), tensors)
        self.config, self.origin = config, Origin()
        self.edits: Edits = ()

    def _checked(self, tokens: Tensor, start: int) -> Tensor:
        tokens, config = torch.as_tensor(tokens, device=self.device), self.config
        if tokens.ndim != 2 or not tokens.numel() or tokens.is_floating_point():
            raise InputError(f"need token ids as [batch, time]; got shape {list(tokens.shape)}")
        if tokens.min() < 0 or tokens.max() >= config.vocabulary:
            raise InputError(f"token ids must be from 0 to {config.vocabulary - 1}")
        if config.max_tokens and start + tokens.shape[1] > config.max_tokens:
            raise InputError(
                f"its longrope factors are for {config.max_tokens} tokens; load it with "
                f"context={start + tokens.shape[1]} or more"
            )
        return tokens.long()

    @torch.no_grad()
    def trace(self, tokens: Tensor, *keep: str) -> Trace:
        """Run once, without gradients, and return the values that `keep` names."""
        trace = Trace(*keep)
        named = {point for name in keep for point in points_matching(self.config, name)}
        self(tokens, trace=trace, last_only=not named & {"result_norm", "result_output"})
        return trace

    @torch.no_grad()
    def generate(
        self,
        tokens: Tensor,
        count: int,
        *,
        temperature: float = 0.0,
        seed: int = 0,
        stop: int | None = None,
    ) -> Tensor:
        """Generate up to `count` ids after each row; at temperature 0, always the likeliest.

        A row that has reached the `stop` id repeats it until all have.
        """
        check_count("count", count)
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more; got {temperature}")
        cache, seeded = Cache(), torch.Generator().manual_seed(seed)
        made: list[Tensor] = []
        for _ in progress(range(count), "generating"):
            logits = self(made[-1] if made else tokens, cache=cache, last_only=True)[:, 0].cpu()
            if temperature:
                chosen = (logits.float() / temperature).softmax(-1).multinomial(1, generator=seeded)
            else:
                chosen = logits.argmax(-1, keepdim=True)
            if made and stop is not None:
                chosen[made[-1] == stop] = stop
            made.append(chosen)
            if stop is not None and (chosen == stop).all():
                break
        return torch.cat(made, 1).to(self.device)

    def replace(
        self,
        config: Config | None = None,
        *,
        tensors: Mapping[str, Tensor] | None = None,
        edits: Mapping[str, Editor] | None = None,
    ) -> Self:
        """Return a copy with another config, other tensors or lasting edits. It shares the rest.

        Hooks and replaced layers carry over, unless the config changes the tensors' shapes.
        """
        config, own = config or self.config, dict(self.named_parameters(remove_duplicate=False))
        if config.tied and _HEAD in own and own[_HEAD] is own.get(_TABLE):
            del own[_HEAD]  # so that it follows a new embedding
            config, tensors = tie_head(config, {**own, **(tensors or {})})
        else:
            config, tensors = replace(config, tied=False), {**own, **(tensors or {})}
        if untied_shapes(config) == untied_shapes(self.config):
            changed = _sharing_copy(self, config, tensors).eval()
        else:
            changed = type(self)(config, tensors)
        changed.origin, changed.edits = self.origin, (*self.edits, *(edits or {}).items())
        for pattern, _ in changed.edits:
            points_matching(changed.config, pattern)
        return changed

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, loaded on first use."""
        return self.origin.tokenizer

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def _parts(self) -> list[display.Part]:
        return [f"{self.origin.name}: {self.config.summary()}", self.config.table()]


def as_parameter(tensor: Tensor) -> nn.Parameter:
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def _check_shapes(wanted: Shapes, tensors: Tensors) -> None:
    for name in {**wanted, **tensors}:
        if name not in wanted:
            raise InputError(f"the graph has no place for {name}")
        if name not in tensors:
            raise InputError(f"{name} is missing")
        if (found := tuple(tensors[name].shape)) != wanted[name]:
            raise InputError(f"{name} has shape {found}, but the config implies {wanted[name]}")


def untied_shapes(config: Config) -> Shapes:
    return replace(config, tied=False).shapes()


def tie_head(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Make a tied head the embedding's own parameter; untie it if another head is given."""
    table = tensors.get(_TABLE)
    if config.tied and table is not None and tensors.get(_HEAD, table) is table:
        return config, {**tensors, **dict.fromkeys((_TABLE, _HEAD), as_parameter(table))}
    return replace(config, tied=False), tensors


def _sharing_copy(model: M, config: Config, tensors: Tensors) -> M:
    """Copy the modules shallowly, and give the copies `config` and `tensors`."""
    own = dict(model.named_parameters(remove_duplicate=False))
    _check_shapes({name: tuple(tensor.shape) for name, tensor in own.items()}, tensors)

    def twin(module: nn.Module) -> Any:
        # A deep copy would also copy whatever a hook records into.
        made = object.__new__(type(module))
        for name, value in vars(module).items():
            vars(made)[name] = value.copy() if isinstance(value, dict | set) else value
        if vars(module).get("config") == vars(model)["config"]:
            vars(made)["config"] = config
        return made

    copy: M = twin(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if name:
            copy.set_submodule(name, twin(module))
    for name, tensor in tensors.items():
        owner, _, slot = name.rpartition(".")
        setattr(copy.get_submodule(owner), slot, as_parameter(tensor))
    return copy
