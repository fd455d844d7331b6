"""Run a model on text and record what flows into each of its matrices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd
import torch

from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.name_map import WithOtherNames
from workbench.models.sampling import sampled_chats, sampled_text
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.windows import DEFAULT_WINDOW, cut_windows, window_length
from workbench.weights.calibration.fisher import InputRecorder, SensitivityRecorder
from workbench.weights.calibration.stats import InputStats
from workbench.weights.settings import DEFAULTS, Settings


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Input statistics by matrix name: `inputs` to fit codecs to, `held_out` to judge them on."""

    model: str
    texts: tuple[Text, ...]
    inputs: Mapping[str, InputStats]
    held_out: Mapping[str, InputStats]

    def key(self, name: str) -> str:
        """The name itself, once it is known to be covered."""
        if name not in self.inputs:
            raise InputError(f"the calibration of {self.model} does not cover {name}")
        return name

    def stats_for(self, model: Model, name: str) -> InputStats:
        """A matrix's inputs, even if this was made on a module that came with no checkpoint."""
        if all(part.live.name in self.inputs for part in model.names.parts[name]):
            return gather(model, name, self.inputs)
        return self.inputs[self.key(name)]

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
    share = DEFAULTS.weighted_share if sensitivity else None
    return Calibration(
        model.name,
        texts,
        _record(model, names, texts, length, windows, share),
        _record(model, names, unseen, length, windows, None) if unseen else {},
    )


def calibrate_whole(
    model: Model,
    text: Texts | None,
    device: str | torch.device | None,
    settings: Settings = DEFAULTS,
) -> Calibration:
    """What `compress` measures: every matrix, with sensitivities."""
    model, texts = model.on(device), as_texts(text, "calibration")
    if text is None:
        # The default texts are all about Python; the model's own cover what else it knows.
        has_room = (model.context or math.inf) >= DEFAULT_WINDOW
        kinds = [sampled_text, *[sampled_chats] * bool(model.tokenizer.chat_template and has_room)]
        share = settings.calibration_tokens // (len(texts) + len(kinds))
        texts = (*texts, *(sample(model, share) for sample in kinds))
    length = window_length(model, None)
    count = max(1, settings.calibration_tokens // length // len(texts))
    # Statistics can bear bfloat16 products. Allowing them selects oneDNN, which is also the
    # faster at float32 on AMD's processors with AVX-512.
    with torch.backends.mkldnn.flags(True, allow_tf32=None, fp32_precision="bf16"):
        inputs = _record(model, model.select("*"), texts, length, count, settings.weighted_share)
    return Calibration(model.name, texts, inputs, {})


def _check_unseen(calibration: Sequence[Text], texts: Sequence[Text]) -> None:
    for text in texts:
        if any(text.content == seen.content for seen in calibration):
            raise InputError(
                f"{text.name}: was used for calibration, so it would flatter the score"
            )


def _record(
    model: Model,
    names: Sequence[str],
    texts: Sequence[Text],
    length: int,
    count: int | None,
    weighted_share: float | None,
) -> Mapping[str, InputStats]:
    live = model.names.live_matrices(names)
    recorder = (
        InputRecorder(model, live)
        if weighted_share is None
        else SensitivityRecorder(model, live, weighted_share)
    )
    batches = [
        (f"window {number} of {text.name}", window)
        for text in texts
        for number, window in enumerate(cut_windows(model, text, length, count), 1)
    ]
    for where, window in progress(batches, "calibrating"):
        recorder.read(window.tokens, where)
    found = recorder.statistics()
    # A checkpoint may leave out the module's prefix, as GPT-2's does.
    prefix = getattr(model.module, "base_model_prefix", "") + "."
    others = {name.removeprefix(prefix): stats for name, stats in found.items()} | found
    return WithOtherNames({name: gather(model, name, found) for name in names}, others)


def gather(model: Model, name: str, live: Mapping[str, InputStats]) -> InputStats:
    """A matrix's statistics, from those of the module's matrices that hold its rows."""
    parts = model.names.parts[name]
    first = live[parts[0].live.name]
    if first.sensitivity is None:
        return first
    sensitivity = torch.zeros(model.matrices[name].shape[0])
    for part in parts:
        if (measured := live[part.live.name].sensitivity) is not None:
            sensitivity[part.rows] = measured[part.at] * part.scale**2
    return replace(first, sensitivity=sensitivity)
