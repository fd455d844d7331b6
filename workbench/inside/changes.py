"""Interventions. Each gives a new model that shares the weights it leaves alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count
from workbench.graph.config import Config
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor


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
        config: Config = model.config
        chosen = chosen_layers(self.layer, range(len(config.layers)), "a feed-forward")
        layers = tuple(
            replace(layer, clamp=self.limit, expert_clamp=self.limit) if n in chosen else layer
            for n, layer in enumerate(config.layers)
        )
        return model.replace(replace(config, layers=layers))
