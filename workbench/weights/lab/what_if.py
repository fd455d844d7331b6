"""Try codecs on a live model, leaving the original as it was."""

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
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer, score_passage
from workbench.models.spelling import Speller
from workbench.models.texts import Texts, as_texts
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
    calibrated: int = 0  # those of them that were fitted to a calibration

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
        ) + display.calibrated_share(self.calibrated, self.weights)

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
    sizes = [decoded[row["matrix"]].numel() for row in rows]
    fitted = (
        n for n, row in zip(sizes, rows, strict=True) if codec.uses_inputs and not row["note"]
    )
    return WhatIf(changed, pd.DataFrame(rows), sum(sizes), sum(fitted))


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
    scorers = [Scorer.on(model, [t], window, windows).against(model, keep=True) for t in texts]
    chance = [scorer.uniform_kl for scorer in progress(scorers, "scoring the original")]
    rows = []
    for codec in progress(listed, "comparing"):
        result = _apply(model, codec, matrices, len(matrices))
        for item, scorer, uniform in zip(texts, scorers, chance, strict=True):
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
                    **scorer.score(result.model),
                    "uniform_kl": uniform,
                    "protocol": str(scorer.protocols[0]),
                }
            )
    return pd.DataFrame(rows)


class Passage:
    """A text short enough to rescore at every move of a slider."""

    def __init__(self, model: Model, text: str) -> None:
        self._model, self.text = model, text
        self._tokens = torch.cat([model.start_tokens, model.tokenize(text)])[: model.context]
        if len(self._tokens) < 2:
            raise InputError(f"the passage needs at least two tokens; got {text!r}")
        self._original = model.logits(self._tokens)
        odds, self._likeliest = self._original[-1].softmax(-1).topk(_NEXT_TOKENS)
        names = Speller(model.tokenizer).each(self._likeliest)
        self.next_tokens = pd.Series(odds.tolist(), names)

    def effect(self, trip: RoundTrip) -> tuple[dict[str, float], NDArray[Any]]:
        """Scores with this one matrix changed, and the new odds of `next_tokens`."""
        logits = self._model.with_matrices({trip.matrix.name: trip.decoded}).logits(self._tokens)
        per_token, odds = score_passage(self._tokens, logits, self._original)
        scores = {"kl": per_token["kl"].mean(), "top1_agreement": per_token["agrees"].mean()}
        return {"tokens": len(per_token), **scores}, odds[1, self._likeliest].numpy()
