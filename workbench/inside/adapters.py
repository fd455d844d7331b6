"""Control vectors and LoRA adapters, from tensors or from llama.cpp's files."""

import os
import re
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import check_finite
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.graph.step35 import Step35
from workbench.inside.changes import Change, M, chosen_layers, layout_of, needs_graph
from workbench.inside.passages import TextOrTokens, encode, open_model
from workbench.models.layout import Layout
from workbench.models.load import ModelSource


@dataclass(frozen=True, eq=False)
class Steer(Change):
    """Add `strength` times a control vector to each layer's output, or to one `layer`'s.

    `vectors` is [layers, width] or a control-vector GGUF. As in llama.cpp, layer 0 has none.
    """

    vectors: Tensor | ArrayLike | StrPath = field(repr=False)
    strength: float = 1.0
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: M) -> M:
        layout = layout_of(model)
        if isinstance(self.vectors, str | os.PathLike):
            vectors = _read_control_vectors(self.vectors, layout)
        else:
            vectors = torch.as_tensor(self.vectors)
        if vectors.shape != (wanted := (len(layout.heads), layout.width)):
            raise InputError(f"need control vectors of shape {wanted}; got {tuple(vectors.shape)}")
        vectors = self.strength * vectors
        check_finite(vectors, "the control vector")
        chosen = chosen_layers(self.layer, range(1, len(layout.heads)), "a control vector")
        return model.replace(edits={f"l_out-{n}": partial(_shifted, vectors[n]) for n in chosen})


def _shifted(vector: Tensor, x: Tensor) -> Tensor:
    return x + vector.to(x)


def control_vectors(model: ModelSource, toward: TextOrTokens, away: TextOrTokens) -> Tensor:
    """Return [layers, width]: each layer's mean output on one passage, less that on another."""
    opened = open_model(model)

    def means(passage: TextOrTokens) -> Tensor:
        outputs = opened.trace(encode(opened, passage, least=2)[0], "l_out").values()
        # The first token's output is often huge, whatever the text says.
        return torch.stack([output[0, 1:].mean(0) for output in outputs])

    return means(toward) - means(away)


def _open(path: StrPath, kind: str, **required: str) -> Checkpoint:
    file = open_checkpoint(path)
    for key, value in required.items():
        if (found := file.keys.get(key)) != value:
            raise InputError(f"{file.name}: not {kind}: its {key} is {found!r}, not {value!r}")
    return file


def _read_control_vectors(path: StrPath, layout: Layout) -> Tensor:
    file = _open(path, "a control vector", **{"general.architecture": "controlvector"})
    vectors = torch.zeros(len(layout.heads), layout.width)
    for name, info in file.tensors.items():
        layer = re.fullmatch(r"direction\.([0-9]{1,9})", name)
        if not layer or not 0 < int(layer[1]) < len(vectors) or info.shape != (layout.width,):
            raise InputError(
                f"{file.name}: {name} of shape {info.shape} does not fit layers 1 to "
                f"{len(vectors) - 1} of width {layout.width}"
            )
        vectors[int(layer[1])] = file.tensor(name)
    return vectors


@dataclass(frozen=True)
class Lora(Change):
    """Merge a LoRA adapter GGUF: W + strength · (alpha / rank) · B·A for each of its pairs."""

    path: StrPath
    strength: float = 1.0

    def apply(self, model: M) -> M:
        if not isinstance(model, Step35):
            raise needs_graph(self)
        required = {"general.architecture": "step35", "adapter.type": "lora"}
        file = _open(self.path, "a Step35 LoRA adapter", **required)
        alpha = TypedKeys(file.keys).get("adapter.lora.alpha", float, 0.0)
        weights, merged = dict(model.named_parameters(remove_duplicate=False)), {}
        for name in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in file.tensors):
            pair = [f"{name}.lora_a", f"{name}.lora_b"]
            if name not in weights or not all(half in file.tensors for half in pair):
                raise InputError(f"{file.name}: {name} is not a LoRA pair for one of our matrices")
            weight = weights[name].detach()
            a, b = (file.tensor(half).float().to(weight.device) for half in pair)
            left, right = (a, b.mT) if name == "token_embd.weight" and b.ndim == 2 else (b, a)
            rank = left.shape[-1]
            shape: tuple[int, ...] = weight.shape
            wanted = (*shape[:-1], rank), (*shape[:-2], rank, shape[-1])
            if len(shape) < 2 or (left.shape, right.shape) != wanted:
                raise InputError(
                    f"{file.name}: factors {tuple(a.shape)} and {tuple(b.shape)} do not fit {name} "
                    f"of shape {tuple(weight.shape)}"
                )
            merged[name] = (weight + self.strength * (alpha / rank or 1) * left @ right).to(weight)
            check_finite(merged[name], f"{file.name}: the adapted {name}")
        if "token_embd.weight" in merged:  # as in llama.cpp, a tied head does not follow
            merged.setdefault("output.weight", weights["output.weight"])
        return model.replace(tensors=merged)
