"""Which matrices of a compressed model do the harm, measured by putting the originals back."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from workbench.core.errors import InputError, check_choice
from workbench.core.progress import progress
from workbench.models.comparable import check_comparable
from workbench.models.load import ModelSource, load_model
from workbench.models.model import Model
from workbench.models.scorer import Scorer
from workbench.models.texts import Texts, as_texts
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.predict import GROUPINGS, costs_of, group_of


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
