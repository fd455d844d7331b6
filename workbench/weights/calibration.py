"""Run a model on text and record what flows into each of its matrices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench import display
from workbench.errors import InputError
from workbench.models.model import Model, ModelSource, load_model
from workbench.models.naming import Patterns
from workbench.models.tensors import check_finite
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.windows import cut_windows, window_length
from workbench.progress import progress
from workbench.weights.inputs import InputStats

# Where each way of applying a matrix takes its input and its weight.
_PRODUCTS: dict[Callable[..., Any], tuple[int, int]] = {
    torch.nn.functional.linear: (0, 1),
    torch.addmm: (1, 2),
    torch.matmul: (0, 1),
    Tensor.matmul: (0, 1),
}


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Input statistics by matrix name: `inputs` to fit codecs to, `held_out` to judge them on."""

    model: str
    texts: tuple[Text, ...]
    inputs: Mapping[str, InputStats]
    held_out: Mapping[str, InputStats]

    def key(self, name: str) -> str:
        """The model's name for a matrix, which may add a prefix to the checkpoint's."""
        if name in self.inputs:
            return name
        found = [key for key in self.inputs if key.endswith(f".{name}")]
        if len(found) != 1:
            raise InputError(f"the calibration of {self.model} does not cover {name}")
        return found[0]

    def check_unseen(self, texts: Sequence[Text]) -> None:
        _check_unseen(self.texts, texts)

    def table(self) -> pd.DataFrame:
        """Tokens seen by each matrix, and its strongest input channel's RMS over the median's."""
        rms = [stats.covariance.diagonal().sqrt() for stats in self.inputs.values()]
        return pd.DataFrame(
            {
                "matrix": list(self.inputs),
                "tokens": [stats.tokens for stats in self.inputs.values()],
                "peak_to_median": [float(channel.max() / channel.median()) for channel in rms],
            }
        )

    def __repr__(self) -> str:
        names = " and ".join(text.name for text in self.texts)
        return f"Inputs of {len(self.inputs)} matrices of {self.model}, on {names}"

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self)) + self.table().to_html(
            max_rows=20, index=False, float_format=display.number
        )


def calibrate(
    model: ModelSource,
    select: Patterns | None = None,
    *,
    text: Texts | None = None,
    held_out: Texts | None = None,
    window: int | None = None,
    windows: int | None = 4,
) -> Calibration:
    """Record the inputs of the selected matrices on `windows` windows of each text.

    With `held_out` texts, also record inputs on those, so that output errors are measured on
    text that no codec was fitted to. Memory: 4·inputs² bytes for each distinct input.
    """
    texts = as_texts(text, "calibration")
    unseen = () if held_out is None else as_texts(held_out, "evaluation")
    _check_unseen(texts, unseen)
    model = load_model(model)
    names, length = model.select(select), window_length(model, window)
    return Calibration(
        model.name,
        texts,
        _record(model, names, texts, length, windows),
        _record(model, names, unseen, length, windows) if unseen else {},
    )


def _check_unseen(calibration: Sequence[Text], texts: Sequence[Text]) -> None:
    for text in texts:
        if any(text.content == seen.content for seen in calibration):
            raise InputError(
                f"{text.name}: was used for calibration, so it would flatter the score"
            )


def _record(
    model: Model, names: Sequence[str], texts: Sequence[Text], length: int, count: int | None
) -> dict[str, InputStats]:
    batches = [
        (f"window {number} of {text.name}", window)
        for text in texts
        for number, window in enumerate(cut_windows(model, text, length, count), 1)
    ]
    recorder = _Recorder(model, names)
    needs_head = any(model.matrices[name].kind in ("head", "embedding") for name in names)
    for recorder.batch, window in progress(batches, "calibrating"):
        with model.running(), recorder:
            model._forward(window.tokens[None].to(model.module.device), last_only=not needs_head)
    return recorder.statistics()


class _Recorder(TorchFunctionMode):
    """Watches products, not modules: routers and stacked experts have no module of their own."""

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        super().__init__()
        self.batch = ""
        self._infos = {name: model.matrices[name] for name in names}
        self._name_at = {
            info.view(model._parameters[info.tensor]).data_ptr(): name
            for name, info in self._infos.items()
        }
        self._sums: dict[str, Tensor] = {}
        self._tokens = dict.fromkeys(names, 0)
        self._same_as: dict[str, str] = {}
        self._last: tuple[Tensor | None, str] = (None, "")

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and len(args) > _PRODUCTS[func][1]:
            rows, weight = (args[position] for position in _PRODUCTS[func])
            if weight.ndim == 2 and (name := self._name_at.get(weight.data_ptr())):
                self._add(name, rows)
        return func(*args, **(kwargs or {}))

    def _add(self, name: str, rows: Tensor) -> None:
        # Query, key and value read the very same tensor, as do gate and up: one sum serves them.
        if rows is self._last[0] and name != self._last[1]:
            self._same_as[name] = self._last[1]
            return
        self._last = (rows, name)
        values = rows.flatten(0, -2).float()  # a float16 of 300 would overflow when squared
        check_finite(values, f"in {self.batch}, the input of {name}")
        if name not in self._sums:
            self._sums[name] = values.new_zeros(values.shape[1], values.shape[1])
        self._sums[name].addmm_(values.T, values)
        self._tokens[name] += len(values)

    def statistics(self) -> dict[str, InputStats]:
        found = {
            name: InputStats(total.div_(max(self._tokens[name], 1)).cpu(), self._tokens[name])
            for name, total in self._sums.items()
        }
        return {
            name: found.get(self._same_as.get(name, name))
            or InputStats(torch.zeros(()).expand(info.shape[1], info.shape[1]), 0)
            for name, info in self._infos.items()
        }
