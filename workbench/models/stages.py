"""A model run a few layers at a time, by its own forward pass.

Layers before a stage are skipped by handing back what they gave earlier, and the pass is stopped
after it. So masks, positions and all else reach each layer as its family builds them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.tensors import MatrixInfo
from workbench.models.model import Model

STAGE_WEIGHTS = 2**24  # small layers go together, since each stage costs a second forward pass

# The tensors that a layer returned, by their place in its tuple.
State = dict[str, Tensor]


class _StopError(Exception):
    def __init__(self, output: Any) -> None:
        self.output = output


class Stages:
    """Stage s runs the layers from `cuts[s]` to the next cut. The last runs only what follows them.

    A model that is small, or whose layers pass on more than they return, is a single stage.
    """

    def __init__(self, model: Model) -> None:
        self._model, self.cuts = model, [0]
        self._prefix, self._layers = model.backend.layers()
        self._forms: dict[int, Any] = {}  # by cut, an example of what the layer before returns
        weights = 0
        for number, layer in enumerate(self._layers):
            size = sum(parameter.numel() for parameter in layer.parameters())
            if weights and weights + size > STAGE_WEIGHTS:
                self.cuts.append(number)
                weights = 0
            weights += size
        if len(self.cuts) > 1 or (self._layers and model.parameters > STAGE_WEIGHTS):
            self.cuts.append(len(self._layers))
        self.is_indivisible = len(self.cuts) > 1 and not self._agrees()
        if self.is_indivisible:
            self.cuts = [0]

    def __len__(self) -> int:
        return len(self.cuts)

    def of(self, live: MatrixInfo) -> set[int]:
        """The stages that may use a matrix. One outside the layers is before or after them."""
        if not self._layers or not live.tensor.startswith(f"{self._prefix}."):
            return {0, len(self) - 1}
        layer = int(live.tensor.removeprefix(f"{self._prefix}.").partition(".")[0])
        return {sum(cut <= layer for cut in self.cuts) - 1}

    def run(
        self, stage: int, tokens: Tensor, state: State, begin: Callable[[], None] = lambda: None
    ) -> State:
        """From the state before a stage to that after it, which for the last is its logits.

        `begin` is called once the skipped part is over.
        """
        start, replaced = self.cuts[stage], {}

        def skip(number: int, *_: Any, **__: Any) -> Any:
            if number == start - 1:
                begin()
            form = self._forms[start]
            if isinstance(form, Tensor):
                return state["0"].clone()  # the model may go on in place
            return type(form)(
                state[str(n)].clone() if str(n) in state else v for n, v in enumerate(form)
            )

        def stop(forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
            raise _StopError(forward(*args, **options))

        for number in range(start):
            replaced[self._layers[number]] = partial(skip, number)
        if stage < len(self) - 1:
            last = self._layers[self.cuts[stage + 1] - 1]
            replaced[last] = partial(stop, last.forward)
        if not start:
            begin()
        try:
            with _forwards(replaced):
                return {"0": self._model.backend.forward(tokens[None].to(self._model.device))}
        except _StopError as stopped:
            output = stopped.output
        self._forms.setdefault(self.cuts[stage + 1], output)
        items = [output] if isinstance(output, Tensor) else output
        return {str(n): item for n, item in enumerate(items) if isinstance(item, Tensor)}

    def _agrees(self) -> bool:
        """Whether stages give the whole model's logits, each having been run for other tokens."""
        held = [id(p) for layer in self._layers for p in layer.parameters()]
        if len(set(held)) < len(held):  # layers that share weights cannot be measured apart
            return False
        tokens, states = torch.arange(1, 9) % self._model.vocabulary, list[State]([{}, {}])
        whole = self._model.logits(tokens)
        try:
            with self._model.running():
                for stage in range(len(self)):
                    pairs = zip((tokens, tokens.flip(0)), states, strict=True)
                    states = [self.run(stage, ids, state) for ids, state in pairs]
        except (LookupError, TypeError, AttributeError, ValueError, RuntimeError):
            return False  # a layer missed what a skipped one should have left it
        return torch.allclose(states[0]["0"][0].float().cpu(), whole, rtol=1e-4, atol=1e-4)


@contextmanager
def _forwards(replaced: dict[Any, Any]) -> Iterator[None]:
    """Give layers another `forward` for a while."""
    before = {layer: vars(layer).get("forward") for layer in replaced}
    try:
        for layer, forward in replaced.items():
            layer.forward = forward
        yield
    finally:
        for layer, forward in before.items():
            vars(layer).pop("forward", None)
            if forward:
                layer.forward = forward
