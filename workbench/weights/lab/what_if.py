"""Try codecs on a live model, leaving the original as it was."""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from numpy.typing import NDArray

from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.errors import InputError
from workbench.core.progress import progress
from workbench.models.corpus import as_texts
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer, score_passage
from workbench.models.spelling import Speller
from workbench.models.texts import Texts
from workbench.weights.calibration.calibrate import Calibration, check_calibration
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.codecs.codec import (
    Codec,
    RoundTrip,
    decode_checked,
    run_codec,
    warn_if_no_saving,
)
from workbench.weights.lab.identity import identity
from workbench.weights.lab.recipe import Treatment, as_treatment, as_treatments, assigned
from workbench.weights.matrix import load_matrix

_NEXT_TOKENS = 5
_COLUMNS = ["matrix", "method", "setting", "bytes", "weight_error"]  # of a table with no rows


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
    def model_bytes(self) -> int:
        """Bytes of the whole model, with the rest as it was stored."""
        replaced = sum(self.model.matrices[name].nbytes for name in self.table["matrix"])
        return self.model.nbytes - replaced + self.nbytes

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights if self.weights else math.nan

    def __repr__(self) -> str:
        if self.table.empty:
            return f"{self.model.name}: no matrix is changed"
        return (
            f"{self.model.name}: {len(self.table)} matrices in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight, "
            f"mean weight error {self.table['weight_error'].mean():.3f}"
        ) + display.calibrated_share(self.calibrated, self.weights)

    def _repr_html_(self) -> str:
        return display.paragraph(repr(self))


class Bench:
    """Tries one recipe after another on a model, and encodes a matrix only once with each codec.

    It keeps the encoded bytes. With `hold`, it keeps the matrices and their factors too.
    """

    def __init__(
        self, model: Model, calibration: Calibration | None = None, *, hold: bool = False
    ) -> None:
        check_calibration(calibration)
        self.model, self._calibration = model, calibration
        load = partial(load_matrix, model, calibration=calibration)
        self._load = cache(load) if hold else load
        self._coded: dict[tuple[str, Hashable], tuple[bytes, dict[str, Any], bool]] = {}

    def check(self, codecs: Mapping[str, Codec]) -> None:
        for name, codec in codecs.items():
            if self._calibration:
                self._calibration.key(name)
            elif codec.uses_inputs:
                raise InputError(f"{name}: has no input statistics; pass a calibration")

    def apply(self, codecs: Mapping[str, Codec], label: str) -> WhatIf:
        self.check(codecs)
        decoded, rows, fitted = {}, [], set()
        for name, codec in progress(codecs.items(), "encoding"):
            if (key := (name, identity(codec))) in self._coded:
                shape = self.model.matrices[name].shape
                decoded[name] = decode_checked(codec, self._coded[key][0], shape)
            else:
                trip = run_codec(self._load(name), codec)
                decoded[name], self._coded[key] = (
                    trip.decoded,
                    (trip.data, trip.row(), trip.calibrated),
                )
            _, row, calibrated = self._coded[key]
            rows.append(row)
            if calibrated and not row["note"]:
                fitted.add(name)
        warn_if_idle([row["matrix"] for row in rows if row["note"]])
        changed = self.model.with_matrices(decoded, f"{self.model.name} with {label}")
        sizes = {name: matrix.numel() for name, matrix in decoded.items()}
        table = pd.DataFrame(rows, columns=None if rows else _COLUMNS)
        return WhatIf(changed, table, sum(sizes.values()), sum(map(sizes.__getitem__, fitted)))

    def keep_only(self, plans: Iterable[Mapping[str, Codec]]) -> None:
        """Drop the bytes that none of these will need."""
        needed = {(name, identity(codec)) for plan in plans for name, codec in plan.items()}
        self._coded = {key: coded for key, coded in self._coded.items() if key in needed}


def what_if(
    model: ModelSource,
    codec: Treatment,
    select: Patterns | None = None,
    calibration: Calibration | None = None,
) -> WhatIf:
    """A copy of the model whose selected matrices have been through the codec.

    A `Recipe` makes its own selections; `select` then narrows it.
    """
    treatment, model = as_treatment(codec), load_model(model)
    codecs = assigned(model, treatment, select)
    result = Bench(model, calibration).apply(codecs, treatment.label)
    if codecs:
        original = sum(model.matrices[name].nbytes for name in codecs)
        warn_if_no_saving(result.model.name, result.nbytes, original)
    return result


def compare(
    model: ModelSource,
    codecs: Treatment | Iterable[Treatment],
    select: Patterns | None = None,
    calibration: Calibration | None = None,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
) -> pd.DataFrame:
    """One row per codec or recipe, and text: the sizes, and the whole model's scores.

    `bytes` counts the changed matrices, and `model_bytes` everything. Holds those matrices, their
    factors and the original's logits throughout, so that each is computed once.
    """
    listed, texts = as_treatments(codecs), as_texts(text, "evaluation")
    check_calibration(calibration)
    if calibration:
        calibration.check_unseen(texts)
    model = load_model(model)
    bench = Bench(model, calibration, hold=True)
    plans = [assigned(model, treatment, select) for treatment in listed]
    for plan in plans:
        bench.check(plan)
    scorers = [Scorer.on(model, [t], window, windows).against(model, keep=True) for t in texts]
    chance = [scorer.uniform_kl for scorer in progress(scorers, "scoring the original")]
    rows = []
    for number, treatment in enumerate(progress(listed, "comparing")):
        result = bench.apply(plans[number], treatment.label)
        bench.keep_only(plans[number + 1 :])
        is_codec = isinstance(treatment, Codec)
        for item, scorer, uniform in zip(texts, scorers, chance, strict=True):
            rows.append(
                {
                    "method": treatment.method,
                    "setting": treatment.setting,
                    "rank": result.table["rank"].max() if is_codec else math.nan,
                    "bits": result.table["bits"].max() if is_codec else math.nan,
                    "bytes": result.nbytes,
                    "bits_per_weight": result.bits_per_weight,
                    "model_bytes": result.model_bytes,
                    "weight_error": result.table["weight_error"].mean(),
                    "text": item.name,
                    **scorer.score(result.model),
                    "uniform_kl": uniform,
                    "protocol": str(scorer.protocols[0]),
                }
            )
    return pd.DataFrame(rows)


class PassageScorer:
    """Scores a changed matrix on a text short enough to rescore at every move of a slider."""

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
