"""A model run a few layers at a time, by its own forward pass.

Layers before a stage are skipped by handing back what they gave earlier, and the pass is stopped
after it. So masks, positions and all else reach each layer as its family builds them.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.tensors import Catalog, MatrixInfo
from workbench.core.cache import DiskCache
from workbench.core.digest import digest
from workbench.core.progress import progress
from workbench.models.model import Model
from workbench.models.tracing import replaced

STAGE_WEIGHTS = 2**24  # small layers go together, since each stage costs a second forward pass

# The tensors that a layer returned, by their place in its tuple.
State = dict[str, Tensor]
Span = tuple[int, int]  # from one cut to a later one


def is_small(model: Catalog) -> bool:
    return model.parameters <= STAGE_WEIGHTS


class _StopError(Exception):
    def __init__(self, output: Any) -> None:
        self.output = output


class Stages:
    """A model cut between its layers. Cut n lies before layer n, and the `end` after the logits.

    A stage runs from one of the `cuts` to the next, and a run may begin at any of the `starts`.
    A model that is small, or whose layers pass on more than they return, is a single stage.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self._prefix, self._layers = model.backend.layers()
        self._forms: dict[int, Any] = {}  # by cut, an example of what the layer before returns
        self.end = max(len(self._layers), 1) + 1
        self.starts, self.cuts, weights = range(1), [0, self.end], 0
        if not self._layers or is_small(model) or not self._agrees():
            return
        self.starts, self.cuts = range(self.end), [0]
        for number, layer in enumerate(self._layers):
            size = sum(parameter.numel() for parameter in layer.parameters())
            if weights and weights + size > STAGE_WEIGHTS:
                self.cuts.append(number)
                weights = 0
            weights += size
        self.cuts += [self.end - 1, self.end]

    def on(self, model: Model) -> "Stages":
        """Return the same stages of a copy of the model."""
        other = copy.copy(self)
        other.model, other._layers = model, model.backend.layers()[1]
        return other

    def spans(self, start: int = 0) -> list[Span]:
        """Return the stages from this cut on."""
        return list(pairwise([start, *(cut for cut in self.cuts if cut > start)]))

    def places(self, live: MatrixInfo) -> list[int]:
        """Return the cuts after which a matrix may be used: its layer's, or the first and last."""
        if self._layers and live.tensor.startswith(f"{self._prefix}."):
            return [int(live.tensor.removeprefix(f"{self._prefix}.").partition(".")[0])]
        return [self.end - 1] if live.kind == "head" else [0, self.end - 1]

    def run(
        self, span: Span, tokens: Tensor, state: State, begin: Callable[[], None] = lambda: None
    ) -> State:
        """Return the state after a span, given that before it. At the end it is the logits.

        `tokens` are one window or a batch of them. `begin` is called once the skipped part is over.
        """
        (start, stop), forwards = span, {}

        def skip(number: int, *_: Any, **__: Any) -> Any:
            if number == start - 1:
                begin()
            form = self._forms[start]
            if isinstance(form, Tensor):
                return state["0"].clone()  # the model may go on in place
            return type(form)(
                state[str(n)].clone() if str(n) in state else v for n, v in enumerate(form)
            )

        def halt(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            raise _StopError(forward(*args, **options))

        for number in range(start):
            forwards[self._layers[number]] = partial(skip, number)
        if stop < self.end:
            last = self._layers[stop - 1]
            forwards[last] = partial(halt, last.forward)
        if not start:
            begin()
        try:
            with ExitStack() as stack:
                for layer, forward in forwards.items():
                    stack.enter_context(replaced(layer, "forward", forward))
                return {
                    "0": self.model.backend.forward(torch.atleast_2d(tokens).to(self.model.device))
                }
        except _StopError as stopped:
            output = stopped.output
        self._forms.setdefault(stop, output)
        items = [output] if isinstance(output, Tensor) else output
        return {str(n): item for n, item in enumerate(items) if isinstance(item, Tensor)}

    def _agrees(self) -> bool:
        """Check that layers run apart give the model's logits, with other tokens between them."""
        held = [id(p) for layer in self._layers for p in layer.parameters()]
        if len(set(held)) < len(held):  # layers that share weights cannot be measured apart
            return False
        tokens, states = torch.arange(1, 9) % self.model.vocabulary, list[State]([{}, {}])
        whole = self.model.logits(tokens)
        try:
            with self.model.running():
                for span in pairwise(range(self.end + 1)):
                    pairs = zip((tokens, tokens.flip(0)), states, strict=True)
                    states = [self.run(span, ids, state) for ids, state in pairs]
        except (LookupError, TypeError, AttributeError, ValueError, RuntimeError):
            return False  # a layer missed what a skipped one should have left it
        return torch.allclose(states[0]["0"][0].float().cpu(), whole, rtol=1e-4, atol=1e-4)


@dataclass(frozen=True)
class States:
    """The states of the `stages`' model, in a cache. The `key` identifies that model."""

    stages: Stages
    cache: DiskCache
    key: str

    def at(self, cut: int, tokens: Tensor) -> State:
        """Return a window's state at a cut. A missing one is made from the nearest before it."""
        if not cut:
            return {}
        if (state := self.cache.read_tensors(self.entry(cut, tokens))) is None:
            earlier = (n for n in range(cut - 1, 0, -1) if self.entry(n, tokens) in self.cache)
            before = self.at(start := next(earlier, 0), tokens)
            with self.stages.model.running():
                state = self.stages.run((start, cut), tokens, before)
            self.cache.write_tensors(self.entry(cut, tokens), state)
        return {place: value.to(self.stages.model.device) for place, value in state.items()}

    def fill(self, cuts: Iterable[int], windows: Sequence[Tensor], room: int) -> None:
        """Make the states at these cuts in turn, keeping `room` bytes of weights for each."""
        cuts = [0, *filter(None, cuts)]
        missing = [t for t in windows if cuts[-1] and self.entry(cuts[-1], t) not in self.cache]
        for _, cut in progress(list(pairwise(cuts)) if missing else [], "running the original"):
            self.stages.model.keep(room)
            for tokens in progress(missing, "windows"):
                if self.entry(cut, tokens) not in self.cache:
                    self.at(cut, tokens)
        self.stages.model.keep(0)

    def entry(self, cut: int, tokens: Tensor) -> str:
        return f"activations/{digest(self.key, cut, tokens)}"
