"""Try codecs on a live model, and find which of its changed matrices do the harm."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from workbench.checkpoints.names import Patterns
from workbench.core import display
from workbench.core.errors import InputError, check_choice
from workbench.core.progress import progress
from workbench.graph.step35 import Step35
from workbench.models.comparable import check_comparable
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer, score_passage
from workbench.models.spelling import Speller
from workbench.models.texts import Texts, as_texts
from workbench.weights.calibration.calibrate import Calibration, check_calibration, check_unseen
from workbench.weights.calibration.stats import warn_if_idle
from workbench.weights.codecs.codec import Codec, RoundTrip, decode_checked, warn_if_no_saving
from workbench.weights.engine import Engine
from workbench.weights.lab.coded import MatrixCoder
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.measure import Runner, tabulate
from workbench.weights.lab.plan import Plan
from workbench.weights.lab.predict import GROUPINGS, costs_of, group_of
from workbench.weights.lab.recipe import Recipe, Treatment, as_treatment, as_treatments
from workbench.weights.matrix import load_matrix

_NEXT_TOKENS = 5
_COLUMNS = ["matrix", "method", "setting", "bytes", "weight_error"]  # of a table with no rows


@dataclass(frozen=True, eq=False, repr=False)
class WhatIf(display.Result):
    """The changed `model`, a `table` row per changed matrix, and how many `weights` they hold."""

    model: Model
    table: pd.DataFrame
    weights: int
    calibrated: int  # those of them that were fitted to a calibration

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

    def _parts(self) -> list[display.Part]:
        if self.table.empty:
            return [f"{self.model.name}: no matrix is changed"]
        return [
            f"{self.model.name}: {len(self.table)} matrices in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight, "
            f"mean weight error {self.table['weight_error'].mean():.3f}"
            + display.calibrated_share(self.calibrated, self.weights)
        ]


def what_if(
    model: ModelSource,
    codec: Treatment,
    select: Patterns | None = None,
    calibration: Calibration | None = None,
) -> WhatIf:
    """Return a copy of the model whose selected matrices have been through the codec.

    A `Recipe` makes its own selections; `select` then narrows it.
    """
    treatment, model = as_treatment(codec), load_model(model)
    engine = _engine(model, calibration)
    plan, coder = _plan(engine, treatment, select), MatrixCoder(engine)
    coder.encode([codecs := plan.weights])
    decoded, rows, idle, fitted = {}, [], [], 0
    for name, each in progress(codecs.items(), "decoding"):
        coded, matrix = coder.coded(name, each), load_matrix(model, name, calibration)
        decoded[name] = decode_checked(each, coded.data, matrix.shape)
        rows.append(RoundTrip(matrix, each, coded.data, decoded[name], coded.calibrated).row())
        fitted += decoded[name].numel() * (coded.calibrated and not coded.idle)
        idle += [name] * coded.idle
    warn_if_idle(idle)
    result = WhatIf(
        plan.rounding(model.with_matrices(decoded, f"{model.name} with {treatment.label}")),
        pd.DataFrame(rows, columns=None if rows else _COLUMNS),
        sum(matrix.numel() for matrix in decoded.values()),
        fitted,
    )
    if codecs:
        original = sum(model.matrices[name].nbytes for name in codecs)
        warn_if_no_saving(result.model.name, result.nbytes, original)
    return result


def _engine(model: ModelSource, calibration: Calibration | None) -> Engine:
    check_calibration(calibration)
    return Engine(model, calibration=calibration)


def _plan(engine: Engine, treatment: Codec | Recipe, select: Patterns | None) -> Plan:
    """Return the plan, once the calibration that was given is known to serve its codecs."""
    codecs = (plan := Plan.of(engine, treatment, select)).weights
    if engine.given:
        engine.given.check_covers(codecs)
    elif fitted := [name for name, codec in codecs.items() if codec.uses_inputs]:
        raise InputError(f"{fitted[0]}: has no input statistics; pass a calibration")
    return plan


def compare(
    model: ModelSource,
    codecs: Treatment | Iterable[Treatment],
    select: Patterns | None = None,
    calibration: Calibration | None = None,
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
    baseline: Treatment | None = None,
) -> pd.DataFrame:
    """Return one row per codec or recipe, and text: the sizes, and the whole model's scores.

    `bytes` counts the changed matrices, and `model_bytes` everything. The work is kept with the
    `calibration`, if there is one; a `Study` keeps it for other kernels too. A `baseline` adds
    `kl_difference` and `loss_difference`, with standard errors: each row minus the baseline, paired
    on the same tokens. `select` narrows the baseline too.
    """
    listed, texts = as_treatments(codecs), as_texts(text, "evaluation")
    if (base := None if baseline is None else as_treatment(baseline)) is not None:
        listed.append(base)
    engine = _engine(model, calibration)
    if calibration:
        check_unseen(calibration.hashes, texts)
    plans = [_plan(engine, treatment, select) for treatment in listed]
    return tabulate(Runner(engine).measure(plans, texts, window, windows), base)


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
        """Return the scores with this one matrix changed, and the new odds of `next_tokens`."""
        logits = self._model.with_matrices({trip.matrix.name: trip.decoded}).logits(self._tokens)
        per_token, odds = score_passage(self._tokens, logits, self._original)
        scores = {"kl": per_token["kl"].mean(), "top1_agreement": per_token["agrees"].mean()}
        return {"tokens": len(per_token), **scores}, odds[1, self._likeliest].numpy()


def error_budget(
    model: ModelSource,
    reference: ModelSource,
    by: str = "role",
    *,
    text: Texts | None = None,
    window: int | None = None,
    windows: int | None = 2,
    calibration: Calibration | None = None,
) -> pd.DataFrame:
    """Return one row per "role", "layer", "tensor" or "matrix" that differs, by harm.

    `kl_alone` is the KL with only that group compressed, and `kl_restored` with all but it.
    `bytes` is what its originals take. The texts are scored together. The reference's
    `calibration`, made with `sensitivity`, adds `kl_predicted`: `predict`'s estimate of `kl_alone`.
    """
    check_choice("by", by, GROUPINGS)
    texts, model, reference = as_texts(text, "evaluation"), load_model(model), load_model(reference)
    if model.backend.inputs or (model.edits and not isinstance(model.module, Step35)):
        raise InputError(f"{model.name}: has edits or rounded activations, which no matrix holds")
    if model.backend.parameters.keys() == reference.backend.parameters.keys():
        # The two may come from checkpoints that name or fuse their tensors differently.
        model = Model(model.module, model.tokenizer, model.name, conversion=reference.conversion)
    groups: dict[str, list[str]] = {}
    for name, info in reference.matrices.items():
        if not torch.equal(model.matrix(name), reference.matrix(name)):
            groups.setdefault(group_of(name, info.tensor, by), []).append(name)
    if not groups:
        raise InputError(f"{model.name} and {reference.name} have the same matrices")
    check_comparable(model, reference, texts)
    predicted = calibration and _predicted(costs_of(reference, calibration), model, groups)
    scorer = Scorer.on(reference, texts, window, windows).against(reference, keep=True)

    def kl(host: Model, donor: Model, names: list[str]) -> float:
        mixed = host.with_matrices({name: donor.matrix(name) for name in names})
        return scorer.score(mixed)["kl"]

    whole = kl(model, reference, [])
    table = pd.DataFrame(
        {
            by: group,
            "weights": sum(math.prod(reference.matrices[name].shape) for name in names),
            "bytes": sum(reference.matrices[name].nbytes for name in names),
            "kl": whole,
            "kl_alone": kl(reference, model, names),
            "kl_restored": kl(model, reference, names),
        }
        for group, names in progress(groups.items(), "measuring")
    )
    if predicted:
        table["kl_predicted"] = predicted
    table["gain_per_mb"] = (whole - table["kl_restored"]) / (table["bytes"] / 1e6)
    return table.sort_values("kl_alone", ascending=False, ignore_index=True)


def _predicted(costs: Costs, model: Model, groups: Mapping[str, Sequence[str]]) -> list[float]:
    found = []
    for names in progress(groups.values(), "predicting"):
        own = {name: costs.of_change(name, model.matrix(name)) for name in names}
        kl = np.array([own.get(name, 0.0) for name in costs.source.matrices])
        found.append(costs.routing.whole(kl))
    return found
