"""Run a model on text and record what flows into each of its matrices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd
import torch

from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.windows import cut_windows, window_length
from workbench.weights.calibration.fisher import InputRecorder, SensitivityRecorder
from workbench.weights.calibration.stats import InputStats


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
    sensitivity: bool = False,
    device: str | torch.device | None = None,
) -> Calibration:
    """Record the inputs of the selected matrices on `windows` windows of each text.

    With `held_out` texts, also record inputs on those, so that output errors are measured on
    text that no codec was fitted to. `sensitivity` also measures how much each output matters,
    which takes a backward pass. Memory: 4·inputs² bytes for each distinct input.
    """
    texts = as_texts(text, "calibration")
    unseen = () if held_out is None else as_texts(held_out, "evaluation")
    _check_unseen(texts, unseen)
    model = load_model(model).on(device)
    names, length = model.select(select), window_length(model, window)
    recorder = SensitivityRecorder if sensitivity else InputRecorder
    return Calibration(
        model.name,
        texts,
        _record(model, recorder(model, names), texts, length, windows),
        _record(model, InputRecorder(model, names), unseen, length, windows) if unseen else {},
    )


def _check_unseen(calibration: Sequence[Text], texts: Sequence[Text]) -> None:
    for text in texts:
        if any(text.content == seen.content for seen in calibration):
            raise InputError(
                f"{text.name}: was used for calibration, so it would flatter the score"
            )


def _record(
    model: Model, recorder: InputRecorder, texts: Sequence[Text], length: int, count: int | None
) -> dict[str, InputStats]:
    batches = [
        (f"window {number} of {text.name}", window)
        for text in texts
        for number, window in enumerate(cut_windows(model, text, length, count), 1)
    ]
    for where, window in progress(batches, "calibrating"):
        recorder.read(window.tokens, where)
    return recorder.statistics()
