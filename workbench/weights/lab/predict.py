"""A whole model's bytes and KL under a recipe, from one calibration."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.checkpoints.names import Patterns, layer_and_role, without_expert
from workbench.checkpoints.tensors import MatrixInfo
from workbench.checkpoints.wbk import weight_count
from workbench.core import display
from workbench.core.errors import InputError, check_choice, warn
from workbench.models.load import ModelSource
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.codecs.codec import Codec
from workbench.weights.engine import Engine
from workbench.weights.lab.costs import Cost, Costs
from workbench.weights.lab.measure import model_bytes
from workbench.weights.lab.recipe import Treatment, as_treatment, assigned, label_of, weights_only

GROUPINGS = ("role", "layer", "tensor", "matrix")
HARSH_KL, HARSH_ERROR = 0.5, 0.3


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(display.Result):
    """`nbytes` and `weights` are the whole model's, and `table` has a row for each matrix.

    In the table, `routing_kl` is the part of `kl` from tokens that change expert, and `error` the
    RMS change of the matrix's outputs over their RMS. `correction` is any measured factor that
    its `kl` includes. `caveats` says what makes the KL doubtful; it is
    `too_harsh` if the changes are too large for a second-order estimate.
    """

    name: str
    nbytes: int
    weights: int
    table: pd.DataFrame
    too_harsh: bool
    caveats: tuple[str, ...]

    @property
    def kl(self) -> float:
        """In nats a token, on text like the calibration's."""
        return float(self.table["kl"].sum())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / self.weights

    def by(self, by: str = "role") -> pd.DataFrame:
        """Sum the table for each "role", "layer" or "tensor", the most harmful first."""
        check_choice("by", by, GROUPINGS)
        rows = zip(self.table["matrix"], self.table["tensor"], strict=True)
        groups = pd.Series([group_of(name, tensor, by) for name, tensor in rows], name=by)
        sums = self.table[["weights", "bytes", "kl"]].groupby(groups).sum().reset_index()
        sums.insert(3, "bits_per_weight", 8 * sums["bytes"] / sums["weights"])
        return sums.sort_values("kl", ascending=False, ignore_index=True)

    def _parts(self) -> list[display.Part]:
        routed = self.table["routing_kl"].sum()
        return [
            f"{self.name}: {self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits per weight, "
            f"predicted KL {self.kl:.3g} nats"
            + (f", of which {routed:.2g} from tokens that change expert" if routed else ""),
            *(caveat[0].upper() + caveat[1:] for caveat in self.caveats),
        ]


def group_of(matrix: str, tensor: str, by: str) -> str:
    """Return the name of a matrix's group.

    >>> [group_of("h.2.up.weight.expert_0", "h.2.up.weight", by) for by in GROUPINGS]
    ['up', 'layer 2', 'h.2.up.weight', 'h.2.up.weight.expert_0']
    """
    layer, role = layer_and_role(without_expert(tensor))
    named = role if layer is None else f"layer {layer}"
    return {"role": role, "layer": named, "tensor": tensor, "matrix": matrix}[by]


def predict(
    model: ModelSource, recipe: Treatment, calibration: Calibration, select: Patterns | None = None
) -> Prediction:
    """Estimate what `compare` would find, given `calibrate(model, "*", sensitivity=True)`.

    The first use of a codec on a matrix encodes it, or a sample of its rows, and the heaviest
    matrices are measured. That work is kept with the calibration. Warns if the recipe is too harsh.
    """
    return checked_prediction(costs_of(model, calibration), recipe, select)


def costs_of(model: ModelSource, calibration: Calibration) -> Costs:
    if not isinstance(calibration, Calibration):
        raise InputError(f'need a calibrate(model, "*", sensitivity=True); got {calibration!r:.60}')
    return Costs(Engine(model, calibration=calibration))


def checked_prediction(costs: Costs, recipe: Treatment, select: Patterns | None) -> Prediction:
    weights_only(recipe, "a prediction covers the weights")
    codecs = assigned(costs.source, treatment := as_treatment(recipe), select)
    result = prediction(costs, codecs, f"{costs.source.name} with {treatment.label}")
    if result.too_harsh:
        warn(result.caveats[0])
    return result


def prediction(costs: Costs, codecs: Mapping[str, Codec], name: str) -> Prediction:
    matrices, found = costs.source.matrices, costs.of(codecs)
    labels = {id(codec): codec for codec in [None, *codecs.values()]}
    shown = {at: label_of(codec) for at, codec in labels.items()}
    each = [found.get(n) or Cost(info.nbytes, 0.0, 0.0) for n, info in matrices.items()]
    kl, nbytes = np.array([cost.kl for cost in each]), np.array([cost.nbytes for cost in each])
    routed = kl * costs.routing.rates(kl)
    places = pd.DataFrame(map(_place, matrices.values()))
    table = places.assign(
        codec=[shown[id(codecs.get(n))] for n in matrices],
        bytes=nbytes,
        bits_per_weight=8 * nbytes / places["weights"].to_numpy(),
        error=[cost.error for cost in each],
        kl=kl + routed,
        routing_kl=routed,
        correction=[cost.correction for cost in each],
    )
    harsh = _too_harsh(table)
    caveats = (*harsh, *_blind_spots(costs, codecs))
    whole = model_bytes(costs.engine) - sum(i.nbytes for i in matrices.values()) + int(nbytes.sum())
    return Prediction(name, whole, weight_count(costs.source), table, bool(harsh), caveats)


def _place(info: MatrixInfo) -> dict[str, object]:
    layer, role = layer_and_role(without_expert(info.tensor))
    about = {"matrix": info.name, "tensor": info.tensor, "layer": layer, "role": role}
    return about | {"weights": math.prod(info.shape)}


def _too_harsh(table: pd.DataFrame) -> list[str]:
    kl, errors = table["kl"].to_numpy(), table["error"].to_numpy()
    broken = errors > HARSH_ERROR
    if kl.sum() > HARSH_KL:
        why = f"its KL is above {HARSH_KL}"
    elif kl[broken].sum() > kl.sum() / 2:
        worst = int((kl * broken).argmax())
        why = f"the outputs of {table['matrix'][worst]} change by {errors[worst]:.0%}"
    else:
        return []
    return [f"this recipe is too harsh for the estimate to hold, since {why}; measure it"]


def _blind_spots(costs: Costs, codecs: Mapping[str, Codec]) -> list[str]:
    found, matrices = [], costs.source.matrices
    if idle := [name for name in codecs if not costs.importances[name].tokens]:
        found.append(
            f"no calibration token reached {len(idle)} changed matrices, such as {idle[0]}; "
            "each counts as if one had"
        )
    if any(i.kind == "router" and n not in costs.importances for n, i in matrices.items()):
        found.append(
            "the calibration lacks the routers, so tokens that change expert are left out; "
            'calibrate on "*"'
        )
    return found
