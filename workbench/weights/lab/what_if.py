"""Try codecs on a live model, leaving the original as it was."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from numpy.typing import NDArray

from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models import evaluation
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.texts import Texts, as_texts
from workbench.models.windows import cut_windows, window_length
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.codecs.codec import Codec, RoundTrip, run_codec, warn_if_no_saving
from workbench.weights.lab.sweeps import as_codecs
from workbench.weights.matrix import Matrix, load_matrices

_NEXT_TOKENS = 5


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf:
    """The changed `model`, a `table` row per changed matrix, and how many `weights` they hold."""

    model: Model
    table: pd.DataFrame
    weights: int

    @property
    def nbytes(self) -> int:
        """Bytes of the changed matrices; the rest of the model is not counted."""
        return int(self.table["bytes"].sum())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    def __repr__(self) -> str:
        return (
            f"{self.model.name}: {len(self.table)} matrices in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight, "
            f"mean weight error {self.table['weight_error'].mean():.3f}"
        )

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self))


def what_if(
    model: ModelSource,
    codec: Codec,
    select: Patterns | None = None,
    calibration: Calibration | None = None,
) -> WhatIf:
    """A copy of the model whose selected matrices have been through the codec."""
    model = load_model(model)
    names = model.select(select)
    result = _apply(model, codec, load_matrices(model, select, calibration), len(names))
    original = sum(model.matrices[name].nbytes for name in names)
    warn_if_no_saving(result.model.name, result.nbytes, original)
    return result


def _apply(model: Model, codec: Codec, matrices: Iterable[Matrix], count: int) -> WhatIf:
    decoded, rows = {}, []
    for matrix in progress(matrices, "encoding", count):
        trip = run_codec(matrix, codec)
        decoded[matrix.name] = trip.decoded
        rows.append(trip.row())
    warn_if_idle([row["matrix"] for row in rows if row["note"]])
    changed = model.with_matrices(decoded, f"{model.name} with {codec.label}")
    return WhatIf(changed, pd.DataFrame(rows), sum(weight.numel() for weight in decoded.values()))


def compare(
    model: ModelSource,
    codecs: Codec | Iterable[Codec],
    select: Patterns | None = None,
    calibration: Calibration | None = None,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
) -> pd.DataFrame:
    """One row per codec and text: the selected matrices' size, and the whole model's scores.

    Holds the selected matrices, their factors and the original's logits throughout, so that
    each is computed once.
    """
    listed, texts = as_codecs(codecs), as_texts(text, "evaluation")
    if calibration:
        calibration.check_unseen(texts)
    model = load_model(model)
    matrices = list(load_matrices(model, select, calibration))
    cuts = [cut_windows(model, item, window_length(model, window), windows) for item in texts]
    originals = [
        [evaluation.predictions(model, part) for part in progress(cut, "scoring the original")]
        for cut in cuts
    ]
    chance = [uniform_kl(original) for original in originals]
    rows = []
    for codec in progress(listed, "comparing"):
        result = _apply(model, codec, matrices, len(matrices))
        for item, cut, original, uniform in zip(texts, cuts, originals, chance, strict=True):
            rows.append(
                {
                    "method": codec.method,
                    "setting": codec.setting,
                    "rank": result.table["rank"].max(),
                    "bits": result.table["bits"].max(),
                    "bytes": result.nbytes,
                    "bits_per_weight": result.bits_per_weight,
                    "weight_error": result.table["weight_error"].mean(),
                    "text": item.name,
                    **evaluation.score(result.model, cut, original),
                    "uniform_kl": uniform,
                    "protocol": str(
                        evaluation.protocol_of(model, item, cut, whole=windows is None)
                    ),
                }
            )
    return pd.DataFrame(rows)


def uniform_kl(predictions: list[torch.Tensor]) -> float:
    """The KL of a model that guesses every token alike: the chance level."""
    entropy = torch.cat([torch.special.entr(logits.softmax(-1)).sum(-1) for logits in predictions])
    return math.log(predictions[0].shape[1]) - float(entropy.mean())


class Passage:
    """A text short enough to rescore at every move of a slider."""

    def __init__(self, model: Model, text: str) -> None:
        self._model, self.text = model, text
        self._tokens = torch.cat([model.start_tokens, model.tokenize(text)])[: model.context]
        if len(self._tokens) < 2:
            raise InputError(f"the passage needs at least two tokens; got {text!r}")
        self._original = model.logits(self._tokens)
        odds, self._likeliest = self._original[-1].softmax(-1).topk(_NEXT_TOKENS)
        names = [model.tokenizer.decode([token]) for token in self._likeliest.tolist()]
        self.next_tokens = pd.Series(odds.tolist(), names)

    def effect(self, trip: RoundTrip) -> tuple[dict[str, float], NDArray[Any]]:
        """Scores with this one matrix changed, and the new odds of `next_tokens`."""
        logits = self._model.with_matrices({trip.matrix.name: trip.decoded}).logits(self._tokens)
        per_token = evaluation.score_tokens(self._tokens[1:], logits[:-1], self._original[:-1])
        summary = evaluation.summarize(per_token)
        scores = {
            "tokens": len(per_token),
            **{key: summary[key] for key in ("kl", "top1_agreement")},
        }
        return scores, logits[-1].softmax(-1)[self._likeliest].numpy()
