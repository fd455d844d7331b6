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
from workbench.checkpoints.rows import Rows, Transform
from workbench.checkpoints.tensors import Catalog, check_finite
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError

Shape = tuple[int, ...]
Stored = Collection[str] | None  # a checkpoint's tensor names, if they are known
# By GGUF name: where it is stored, and its shape in the file. `.weight` is left unsaid.
TensorTable = dict[str, tuple[str | Transform, Shape]]


@dataclass(frozen=True)
class GgufPlan:
    """The shape of each GGUF tensor, how it is made, and the `keys` without their prefix.

    A tensor with no transform holds its `constants`, or zeros. `ignores` tells unused stored ones.
    """

    architecture: str = "step35"
    keys: dict[str, Any] = field(default_factory=dict)
    ignores: Callable[[str], bool] = lambda name: False
    shapes: dict[str, Shape] = field(default_factory=dict)
    transforms: dict[str, Transform] = field(default_factory=dict)
    constants: dict[str, Sequence[float]] = field(default_factory=dict)

    @classmethod
    def unchanged(cls, shapes: dict[str, Shape], **fields: Any) -> "GgufPlan":
        """Return the plan for tensors that already have their GGUF names and layout."""
        return cls(shapes=shapes, transforms={name: Transform(name) for name in shapes}, **fields)

    def add(self, table: TensorTable, block: int | None = None, prefix: str = "") -> None:
        for part, (stored, shape) in table.items():
            suffix = "" if part.endswith(".bias") else ".weight"
            transform = Transform(stored + suffix) if isinstance(stored, str) else stored
            name = f"blk.{block}." * (block is not None) + part + suffix
            self.shapes[name] = shape
            self.transforms[name] = replace(transform, name=prefix + transform.name)

    def add_constant(self, name: str, values: Sequence[float]) -> None:
        if values:
            self.shapes[name], self.constants[name] = (len(values),), values

    def untie(self) -> None:
        """Write a tied embedding as the head too, for an architecture that must have one."""
        self.shapes.setdefault("output.weight", self.shapes["token_embd.weight"])
        self.transforms.setdefault("output.weight", self.transforms["token_embd.weight"])

    def stored_shapes(self) -> Iterator[tuple[str, Shape]]:
        # Where several tensors are cut from one, the last of them reaches its end.
        for name, transform in {s.name: (name, s) for name, s in self.transforms.items()}.values():
            yield from (
                (one, transform.stored_shape(self.shapes[name])) for one in transform.names()
            )

    def checked(self, checkpoint: Catalog) -> "GgufPlan":
        """Check the plan against every stored tensor; return it in the checkpoint's own names."""
        own = {
            text_name(n): checkpoint.aliases.get(n, n)
            for n in (*checkpoint.tensors, *checkpoint.aliases)
        }

        def resolved(transform: Transform) -> Transform:
            # AutoModel saves no "model." or its like before its names.
            first = next(transform.names())
            bare = re.sub(r"^(model|transformer|gpt_neox)\.", "", first)
            found = own.get(first) or own.get(bare, first)
            if transform.experts:
                found = re.sub(r"(?<=experts\.)0(?=\.)", "{}", found)
            return replace(transform, name=found)

        transforms = {name: resolved(transform) for name, transform in self.transforms.items()}
        plan, used = replace(self, transforms=transforms), set[str]()
        for name, shape in plan.stored_shapes():
            if (info := checkpoint.tensors.get(name)) is None:
                wanted = {transform.name for transform in transforms.values()} | used
                near = difflib.get_close_matches(name, checkpoint.tensors.keys() - wanted, 1, 0.5)
                raise InputError(f"{name} is missing" + "".join(f"; it has {n}" for n in near))
            if info.shape != shape:
                raise InputError(f"{name} has shape {info.shape}, but the config implies {shape}")
            if re.fullmatch(r"[IU]\d+|BOOL", info.dtype):
                raise InputError(f"{name} has dtype {info.dtype}, which is not supported")
            used.add(name)
        for name in checkpoint.tensors:
            if name not in used and not self.ignores(text_name(name)):
                raise InputError(
                    f"tensor {name} is not implemented: the config has no place for it"
                )
        return plan

    def rows(self, name: str, checkpoint: Catalog) -> list[Rows]:
        transform = self.transforms.get(name)
        return transform.matrix_rows(checkpoint, self.shapes[name]) if transform else []

    def pieces(self, name: str, read: Callable[[str], Tensor]) -> Iterator[Tensor]:
        """Yield a tensor's values: whole, or an expert at a time if they are stored so."""
        if name in self.constants:
            yield torch.tensor(self.constants[name])
        elif name not in self.transforms:
            yield torch.zeros(self.shapes[name])
        else:
            for stored in self.transforms[name].names():
                check_finite(piece := self.transforms[name].convert(read(stored)), stored)
                yield piece


def text_name(name: str) -> str:
    """Return the name that a stored tensor has in transformers' class for text alone.

    >>> text_name("language_model.model.norm.weight"), text_name("model.language_model.norm.weight")
    ('model.norm.weight', 'model.norm.weight')
    """
    name = re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", unwrapped(name))
    return re.sub(r"^(model\.lm_head|embed_out)\.", "lm_head.", name)


def model_keys(file: Checkpoint) -> TypedKeys:
    """Return a GGUF file's keys for its architecture, without their prefix."""
    if file.keys.get("general.type") == "adapter":
        raise InputError("is an adapter, not a model; apply it with Lora")
    prefix = f"{file.keys.get('general.architecture')}."
    return TypedKeys(
        {k.removeprefix(prefix): file.keys[k] for k in file.keys if k.startswith(prefix)}
    )


def outer_tensors(settings: TypedKeys, stored: Stored, width: int) -> TensorTable:
    """List the tensors outside the layers: the embedding, the last norm, and an untied head."""
    table = (settings.size("vocab_size"), width)
    tied = settings.get("tie_word_embeddings", bool, stored is not None)
    head: TensorTable = {} if tied else {"output": ("lm_head", table)}
    return {
        "token_embd": ("model.embed_tokens", table),
        "output_norm": ("model.norm", (width,)),
    } | head


def swiglu(module: str, hidden: int, width: int, suffix: str = "") -> TensorTable:
    shapes = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    return {f"ffn_{x}{suffix}": (f"{module}.{x}_proj", shape) for x, shape in shapes.items()}


@dataclass(frozen=True)
class ExpertNames:
    """The stored names of experts. `{}` is a number; with no `up`, its rows follow `gate`'s."""

    router: str
    gate: str
    up: str | None
    down: str

    def table(self, count: int, hidden: int, width: int) -> TensorTable:
        gate, up, down = (
            Transform(name, experts=count * ("{}" in name))
            for name in (self.gate, self.up or self.gate, self.down)
        )
        if not self.up:
            gate = replace(gate, rows=slice(hidden))
            up = replace(up, rows=slice(hidden, 2 * hidden))
        return {
            "ffn_gate_inp": (self.router, (count, width)),
            "ffn_gate_exps": (gate, (count, hidden, width)),
            "ffn_up_exps": (up, (count, hidden, width)),
            "ffn_down_exps": (down, (count, width, hidden)),
        }


ONE_BY_ONE = ExpertNames(
    "mlp.gate", *(f"mlp.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down"))
)


FUSED = ExpertNames("mlp.gate", "mlp.experts.gate_up_proj", None, "mlp.experts.down_proj")


def layout_of(layouts: Sequence[ExpertNames], prefix: str, stored: Stored) -> ExpertNames:
    """Return the layout that the experts are stored in; by default the first, the hub's."""
    return next((x for x in layouts if prefix + x.down.format(0) in (stored or ())), layouts[0])


def layer_of(name: str) -> int:
    numbered = re.match(r"(?:model\.layers|blk)\.(\d{1,9})\.", name)
    return int(numbered[1]) if numbered else -1
