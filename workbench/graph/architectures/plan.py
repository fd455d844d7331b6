"""The map from a checkpoint's tensors to GGUF's names, which the graph uses too."""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import unwrapped
from workbench.checkpoints.settings import Settings
from workbench.checkpoints.tensors import TensorSource, check_finite
from workbench.core.errors import InputError
from workbench.graph.origin import Source

Shape = tuple[int, ...]
# By GGUF name: where it is stored, and its shape in the file. `.weight` is left unsaid.
Table = dict[str, tuple[str | Source, Shape]]


@dataclass(frozen=True)
class Plan:
    """A tensor with no source holds its `constants`, or zeros. `keys` lack their prefix.

    `ignores` tells the stored tensors that rightly take no part.
    """

    shapes: dict[str, Shape] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    ignores: Callable[[str], bool] = lambda name: False
    architecture: str = "step35"
    keys: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Sequence[float]] = field(default_factory=dict)

    def add(self, table: Table, block: int | None = None, prefix: str = "") -> None:
        for part, (stored, shape) in table.items():
            suffix = "" if part.endswith(".bias") else ".weight"
            source = Source(stored + suffix) if isinstance(stored, str) else stored
            name = f"blk.{block}." * (block is not None) + part + suffix
            self.shapes[name] = shape
            self.sources[name] = replace(source, name=prefix + source.name)

    def hold(self, name: str, values: Sequence[float]) -> None:
        if values:
            self.shapes[name], self.constants[name] = (len(values),), values

    def stored_shapes(self) -> Iterator[tuple[str, Shape]]:
        # Where several tensors are cut from one, the last of them reaches its end.
        for name, source in {s.name: (name, s) for name, s in self.sources.items()}.values():
            yield from ((one, source.stored_shape(self.shapes[name])) for one in source.names())

    def checked(self, checkpoint: TensorSource) -> "Plan":
        """This plan in the checkpoint's own names, if it accounts for every stored tensor."""
        own = {
            unwrapped(n): checkpoint.aliases.get(n, n)
            for n in (*checkpoint.tensors, *checkpoint.aliases)
        }

        def resolved(source: Source) -> Source:
            # AutoModel saves no "model." before its names.
            first = next(source.names())
            found = own.get(first) or own.get(first.removeprefix("model."), first)
            if source.experts:
                found = re.sub(r"(?<=experts\.)0(?=\.)", "{}", found)
            return replace(source, name=found)

        sources = {name: resolved(source) for name, source in self.sources.items()}
        plan, used = replace(self, sources=sources), set[str]()
        for name, shape in plan.stored_shapes():
            if (info := checkpoint.tensors.get(name)) is None:
                wanted = {source.name for source in sources.values()} | used
                near = difflib.get_close_matches(name, checkpoint.tensors.keys() - wanted, 1, 0.5)
                raise InputError(f"{name} is missing" + "".join(f"; it has {n}" for n in near))
            if info.shape != shape:
                raise InputError(f"{name} has shape {info.shape}, but the config implies {shape}")
            if re.fullmatch(r"[IU]\d+|BOOL", info.dtype):
                raise InputError(f"{name} has dtype {info.dtype}, which is not supported")
            used.add(name)
        for name in checkpoint.tensors:
            if name not in used and not self.ignores(unwrapped(name)):
                raise InputError(
                    f"tensor {name} is not implemented: the config has no place for it"
                )
        return plan

    def pieces(self, name: str, read: Callable[[str], Tensor]) -> Iterator[Tensor]:
        """A tensor's values: whole, or an expert at a time if they are stored so."""
        if name in self.constants:
            yield torch.tensor(self.constants[name])
        elif name not in self.sources:
            yield torch.zeros(self.shapes[name])
        else:
            for stored in self.sources[name].names():
                check_finite(piece := self.sources[name].convert(read(stored)), stored)
                yield piece


def model_keys(file: Checkpoint) -> Settings:
    """A GGUF file's keys for its architecture, without their prefix."""
    if file.keys.get("general.type") == "adapter":
        raise InputError("is an adapter, not a model; apply it with Lora")
    prefix = f"{file.keys.get('general.architecture')}."
    return Settings(
        {k.removeprefix(prefix): file.keys[k] for k in file.keys if k.startswith(prefix)}
    )


def ends(
    settings: Settings,
    stored: Collection[str] | None,
    width: int,
    embedding: str = "model.embed_tokens",
    norm: str = "model.norm",
) -> Table:
    """The embedding, the last norm, and the head unless it is the embedding again."""
    table = (settings.size("vocab_size"), width)
    tied = settings.get("tie_word_embeddings", bool, stored is not None)
    head: Table = {} if tied else {"output": ("lm_head", table)}
    return {"token_embd": (embedding, table), "output_norm": (norm, (width,)), **head}


def swiglu(module: str, hidden: int, width: int, suffix: str = "") -> Table:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{x}{suffix}": (f"{module}.{x}_proj", shape) for x, shape in shapes.items()}


@dataclass(frozen=True)
class Experts:
    """Stored names. `{}` is an expert's number; with no `up`, its rows follow those of `gate`."""

    router: str
    gate: str
    up: str | None
    down: str

    def table(self, count: int, hidden: int, width: int) -> Table:
        gate, up, down = (
            Source(name, experts=count * ("{}" in name))
            for name in (self.gate, self.up or self.gate, self.down)
        )
        if not self.up:
            gate, up = (
                replace(gate, rows=slice(hidden)),
                replace(up, rows=slice(hidden, 2 * hidden)),
            )
        return {
            "ffn_gate_inp": (self.router, (count, width)),
            "ffn_gate_exps": (gate, (count, hidden, width)),
            "ffn_up_exps": (up, (count, hidden, width)),
            "ffn_down_exps": (down, (count, width, hidden)),
        }


ONE_BY_ONE = Experts(
    "mlp.gate", *(f"mlp.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down"))
)


FUSED = Experts("mlp.gate", "mlp.experts.gate_up_proj", None, "mlp.experts.down_proj")


def layout_of(layouts: Sequence[Experts], prefix: str, stored: Collection[str] | None) -> Experts:
    """transformers saves experts in either of two ways; the first is that of the hub."""
    return next((x for x in layouts if prefix + x.down.format(0) in (stored or ())), layouts[0])


def layer_of(name: str) -> int:
    numbered = re.match(r"(?:model\.layers|blk)\.(\d{1,9})\.", name)
    return int(numbered[1]) if numbered else -1
