"""Changes for `what_if`. Each gives a new model, which shares the weights it leaves alone."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count
from workbench.graph.step35 import Step35
from workbench.graph.trace import Editor
from workbench.models.backend import TransformersBackend
from workbench.models.layout import ATTENTION, BIASED, GATE, Layout
from workbench.models.model import Model
from workbench.models.sites import ROUTER_BIASES

M = TypeVar("M", Step35, Model)


class Change(ABC):
    """Subclass this with `apply`, and `what_if` takes it."""

    @abstractmethod
    def apply(self, model: M) -> M:
        """Return the changed model; `model` stays as it was.

        It is the `Step35` graph if the model runs on that, and else a `Model`.
        """


def layout_of(model: Step35 | Model) -> Layout:
    return Layout.of(model.config) if isinstance(model, Step35) else model.layout


def needs_graph(change: Change) -> InputError:
    return InputError(
        f"{type(change).__name__} needs a model on the Step35 graph, from step35.load"
    )


def _with_settings(model: Model, **settings: object) -> Model:
    assert isinstance(model.backend, TransformersBackend)
    return model.with_backend(model.backend.with_settings(settings))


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

    def apply(self, model: M) -> M:
        if not callable(self.function):
            raise InputError(f"an edit must be a function of the value; got {self.function!r:.40}")
        return model.replace(edits={self.point: self.function})


@dataclass(frozen=True)
class ForceGate(Change):
    """Hold gates at `value`: 0 is shut and 1 is open. None means every layer, or every head."""

    value: float
    _: KW_ONLY
    layer: int | None = None
    head: int | None = None

    def apply(self, model: M) -> M:
        if not 0 <= self.value <= 1:
            raise InputError(f"a gate is between 0 and 1; got {self.value}")
        layout = layout_of(model)
        chosen = chosen_layers(self.layer, layout.gated_layers, "gates")
        if self.head is not None:
            check_choice("head", self.head, range(min(layout.heads[number] for number in chosen)))
        return model.replace(edits={f"{GATE}-{n}": self._force for n in chosen})

    def _force(self, gates: Tensor) -> Tensor:
        gates[:, :, slice(None) if self.head is None else self.head] = self.value
        return gates


@dataclass(frozen=True)
class ShutHead(Change):
    """Let one head read no token, so that its output is zero. None means in every layer."""

    head: int
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: M) -> M:
        layout = layout_of(model)
        chosen = chosen_layers(self.layer, layout.attention_layers, "attention")
        check_choice("head", self.head, range(min(layout.heads[number] for number in chosen)))
        # Some families mix or normalise their heads before the projection, so its input won't do.
        return model.replace(edits={f"{ATTENTION}-{n}": self._shut for n in chosen})

    def _shut(self, attention: Tensor) -> Tensor:
        attention[:, self.head] = 0
        return attention


@dataclass(frozen=True)
class DropExpert(Change):
    """Hide an expert from the router, which then takes its next best."""

    expert: int
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: M) -> M:
        layout = layout_of(model)
        chosen = chosen_layers(self.layer, layout.moe_layers, "experts")
        check_choice("expert", self.expert, range(layout.experts))
        model = model.replace(edits={f"{BIASED}-{n}": self._hide for n in chosen})
        _check_enough_experts(model, layout.top_k)
        return model

    def _hide(self, scores: Tensor) -> Tensor:
        scores[..., self.expert] = -math.inf
        return scores


def _check_enough_experts(model: Step35 | Model, top_k: int) -> None:
    """Refuse a model with fewer experts left than top-k, which would pick dropped ones."""
    dropped: dict[str, set[int]] = {}
    for point, editor in model.edits:
        if isinstance(change := getattr(editor, "__self__", None), DropExpert):
            dropped.setdefault(point, set()).add(change.expert)
    left = layout_of(model).experts - max(map(len, dropped.values()), default=0)
    if left < top_k:
        raise InputError(f"{left} experts are left, and each token needs {top_k}")


@dataclass(frozen=True, kw_only=True)
class ZeroRouterBias(Change):
    """Let routers choose by score alone."""

    layer: int | None = None

    def apply(self, model: M) -> M:
        chosen = chosen_layers(self.layer, layout_of(model).biased, "a bias")
        if isinstance(model, Step35):
            names = [f"blk.{n}.exp_probs_b.bias" for n in chosen]
            return model.replace(tensors={n: model.get_parameter(n).detach() * 0 for n in names})
        prefix, layers = model.backend.layers()
        zeros = {
            f"{prefix}.{n}.{name}": copy.deepcopy(bias).requires_grad_(False).zero_()
            for n in chosen
            for name, bias in layers[n].state_dict(keep_vars=True).items()
            if name.endswith(ROUTER_BIASES)
        }
        return _with_settings(model, **zeros)


@dataclass(frozen=True)
class TopK(Change):
    """Send each token to this many experts."""

    experts: int

    def apply(self, model: M) -> M:
        chosen_layers(None, layout_of(model).moe_layers, "experts")
        check_count("top_k", self.experts)
        _check_enough_experts(model, self.experts)
        if isinstance(model, Step35):
            return model.replace(replace(model.config, top_k=self.experts))
        changed = _with_settings(model, top_k=self.experts)
        if changed.layout.top_k != self.experts:
            raise InputError(f"{model.name}: its routers have no top_k to set")
        return changed


@dataclass(frozen=True)
class Window(Change):
    """Let sliding layers see this many tokens, the current one included."""

    tokens: int

    def apply(self, model: M) -> M:
        check_count("a window", self.tokens)
        if isinstance(model, Step35):
            return model.replace(replace(model.config, window=self.tokens))
        changed = _with_settings(model, sliding_window=self.tokens)
        if not changed.layout.sliding or changed.layout.window != self.tokens:
            raise InputError(f"{model.name}: has no sliding window that can be set")
        return changed


@dataclass(frozen=True)
class Clamp(Change):
    """Set the SwiGLU limit of routed experts, shared experts and dense layers; 0 is none."""

    limit: float
    _: KW_ONLY
    layer: int | None = None

    def apply(self, model: M) -> M:
        if not self.limit >= 0:
            raise InputError(f"a clamp is 0 or more; got {self.limit}")
        if not isinstance(model, Step35):
            raise needs_graph(self)
        config = model.config
        chosen = chosen_layers(self.layer, range(len(config.layers)), "a feed-forward")
        layers = tuple(
            replace(layer, clamp=self.limit, expert_clamp=self.limit) if n in chosen else layer
            for n, layer in enumerate(config.layers)
        )
        return model.replace(replace(config, layers=layers))
