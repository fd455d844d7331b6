"""Interventions, with control vectors and LoRA adapters from tensors or llama.cpp's files.

Each gives a new model that shares the weights it leaves alone.
"""

import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import check_finite
from workbench.checkpoints.typed_keys import TypedKeys
from workbench.core.errors import InputError, check_choice, check_count
from workbench.core.files import StrPath
from workbench.graph.config import Config
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor
from workbench.inside.passages import TextOrTokens, encode
from workbench.models.load import ModelSource, as_graph


class Change(ABC):
    """Subclass this with `apply`, and `what_if` takes it."""

    @abstractmethod
    def apply(self, model: Step35) -> Step35:
        """Return the changed model; `model` stays as it was."""


def chosen_layers(layer: int | None, having: Sequence[int], what: str) -> Sequence[int]:
    """Return `layer`, or with None every layer `having` the part. Refuse one that lacks it."""
    if not having:
        raise InputError(f"this model has no layer with {what}")
    if layer is not None:
        check_choice(f"a layer with {what}", layer, having)
    return having if layer is None else [layer]


@dataclass(frozen=True)
class Edit(Change):
    """Replace the value at a trace `point` by `function(value)`."""

    point: str
    function: Editor = field(repr=False)

    def apply(self, model: Step35) -> Step35:
        return model.replace(edits={self.point: self.function})


@dataclass(frozen=True)
class ForceGate(Change):
    """Hold gates at `value`: 0 is shut and 1 is open. None means every layer, or every head."""

    value: float
    _: KW_ONLY
    layer: int | None = None
    head: int | None = None

    def apply(self, model: Step35) -> Step35:
        if not 0 <= self.value <= 1:
            raise InputError(f"a gate is between 0 and 1; got {self.value}")
        layers = model.config.layers
        chosen = chosen_layers(self.layer, [n for n, x in enumerate(layers) if x.gated], "gates")
        if self.head is not None:
            check_choice("head", self.head, range(min(layers[number].heads for number in chosen)))
        return model.replace(edits={f"attn_gate_sigmoid-{n}": self._force for n in chosen})

    def _force(self, gates: Tensor) -> Tensor:
        gates[..., slice(None) if self.head is None else self.head] = self.value
        return gates


@dataclass(frozen=True)
class DropExpert(Change):
    """Hide an expert from the router, which then takes its next best."""

    expert: int
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: Step35) -> Step35:
        config = model.config
        chosen = chosen_layers(self.layer, config.moe_layers, "experts")
        check_choice("expert", self.expert, range(config.experts))
        model = model.replace(edits={f"ffn_moe_probs_biased-{n}": self._hide for n in chosen})
        _check_enough_experts(model)
        return model

    def _hide(self, scores: Tensor) -> Tensor:
        scores[..., self.expert] = -math.inf
        return scores


def _check_enough_experts(model: Step35) -> None:
    """Refuse a model with fewer experts left than top-k, which would pick dropped ones."""
    dropped: dict[str, set[int]] = {}
    for point, editor in model.edits:
        if isinstance(change := getattr(editor, "__self__", None), DropExpert):
            dropped.setdefault(point, set()).add(change.expert)
    left = model.config.experts - max(map(len, dropped.values()), default=0)
    if left < model.config.top_k:
        raise InputError(f"{left} experts are left, and each token needs {model.config.top_k}")


@dataclass(frozen=True, kw_only=True)
class ZeroRouterBias(Change):
    """Let routers choose by score alone."""

    layer: int | None = None

    def apply(self, model: Step35) -> Step35:
        layers = model.config.layers
        biased = [number for number, x in enumerate(layers) if x.moe and x.router_bias]
        names = [f"blk.{n}.exp_probs_b.bias" for n in chosen_layers(self.layer, biased, "a bias")]
        return model.replace(tensors={n: torch.zeros_like(model.get_parameter(n)) for n in names})


@dataclass(frozen=True)
class TopK(Change):
    """Send each token to this many experts."""

    experts: int

    def apply(self, model: Step35) -> Step35:
        chosen_layers(None, model.config.moe_layers, "experts")
        model = model.replace(replace(model.config, top_k=self.experts))
        _check_enough_experts(model)
        return model


@dataclass(frozen=True)
class Window(Change):
    """Let sliding layers see this many tokens, the current one included."""

    tokens: int

    def apply(self, model: Step35) -> Step35:
        check_count("a window", self.tokens)
        return model.replace(replace(model.config, window=self.tokens))


@dataclass(frozen=True)
class Clamp(Change):
    """Set the SwiGLU limit of routed experts, shared experts and dense layers; 0 is none."""

    limit: float
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: Step35) -> Step35:
        if not self.limit >= 0:
            raise InputError(f"a clamp is 0 or more; got {self.limit}")
        config = model.config
        chosen = chosen_layers(self.layer, range(len(config.layers)), "a feed-forward")
        layers = tuple(
            replace(layer, clamp=self.limit, expert_clamp=self.limit) if n in chosen else layer
            for n, layer in enumerate(config.layers)
        )
        return model.replace(replace(config, layers=layers))


@dataclass(frozen=True, eq=False)
class Steer(Change):
    """Add `strength` times a control vector to each layer's output, or to one `layer`'s.

    `vectors` is [layers, width] or a control-vector GGUF. As in llama.cpp, layer 0 has none.
    """

    vectors: Tensor | ArrayLike | StrPath = field(repr=False)
    strength: float = 1.0
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: Step35) -> Step35:
        config = model.config
        if isinstance(self.vectors, str | os.PathLike):
            vectors = _read_control_vectors(self.vectors, config)
        else:
            vectors = torch.as_tensor(self.vectors)
        if vectors.shape != (wanted := (len(config.layers), config.width)):
            raise InputError(f"need control vectors of shape {wanted}; got {tuple(vectors.shape)}")
        vectors = self.strength * vectors
        check_finite(vectors, "the control vector")
        chosen = chosen_layers(self.layer, range(1, len(config.layers)), "a control vector")
        return model.replace(edits={f"l_out-{n}": partial(_shifted, vectors[n]) for n in chosen})


def _shifted(vector: Tensor, x: Tensor) -> Tensor:
    return x + vector.to(x)


def control_vectors(model: ModelSource, toward: TextOrTokens, away: TextOrTokens) -> Tensor:
    """Return [layers, width]: each layer's mean output on one passage, less that on another."""
    graph = as_graph(model)

    def means(passage: TextOrTokens) -> Tensor:
        outputs = graph.trace(encode(graph, passage, least=2)[0], "l_out").values()
        # The first token's output is often huge, whatever the text says.
        return torch.stack([output[0, 1:].mean(0) for output in outputs])

    return means(toward) - means(away)


def _open(path: StrPath, kind: str, **required: str) -> Checkpoint:
    file = open_checkpoint(path)
    for key, value in required.items():
        if (found := file.keys.get(key)) != value:
            raise InputError(f"{file.name}: not {kind}: its {key} is {found!r}, not {value!r}")
    return file


def _read_control_vectors(path: StrPath, config: Config) -> Tensor:
    file = _open(path, "a control vector", **{"general.architecture": "controlvector"})
    vectors = torch.zeros(len(config.layers), config.width)
    for name, info in file.tensors.items():
        layer = re.fullmatch(r"direction\.([0-9]{1,9})", name)
        if not layer or not 0 < int(layer[1]) < len(vectors) or info.shape != (config.width,):
            raise InputError(
                f"{file.name}: {name} of shape {info.shape} does not fit layers 1 to "
                f"{len(vectors) - 1} of width {config.width}"
            )
        vectors[int(layer[1])] = file.tensor(name)
    return vectors


@dataclass(frozen=True)
class Lora(Change):
    """Merge a LoRA adapter GGUF: W + strength · (alpha / rank) · B·A for each of its pairs."""

    path: StrPath
    strength: float = 1.0

    def apply(self, model: Step35) -> Step35:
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
            rank, shape = left.shape[-1], weight.shape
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
