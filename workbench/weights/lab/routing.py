"""The KL from tokens that change expert, which no gradient sees.

Noise in a router's logits swaps a token's last expert for the runner-up whenever it exceeds the gap
between them. So the share of tokens that swap grows as the noise's RMS, not as its square, while
each swap does a fixed harm. This term therefore goes as the *root* of the second-order one, and
leads it for mild recipes. docs/recipes.md has the derivation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import MatrixInfo
from workbench.weights.lab.costs import Costs, Stake

Floats = NDArray[np.float64]

_ORDER = {"attention": 0, "router": 1}  # within a layer; the rest follows


@dataclass(frozen=True, eq=False)
class Routing:
    """For each router, the `harm` of noise as large as its logits.

    `reach` is [routers, matrices]. Times a matrix's second-order KL, it gives the square of the
    relative noise that the matrix brings to the router.
    """

    harm: Floats
    reach: Floats

    def rates(self, kl: Floats) -> Floats:
        """What changes of expert add for each nat of each matrix's `kl`; at the margin, half."""
        noise = np.sqrt(self.reach @ kl)
        per_square = np.divide(self.harm, noise, out=np.zeros_like(noise), where=noise > 0)
        return per_square @ self.reach

    def whole(self, kl: Floats) -> float:
        """The model's KL, given each matrix's second-order one."""
        return float(kl.sum() + self.harm @ np.sqrt(self.reach @ kl))


def routing(costs: Costs) -> Routing:
    """Of the routers that the calibration covers, over the model's matrices in their order."""
    if "routing" not in costs.kept:
        costs.kept["routing"] = _routing(costs)
    found: Routing = costs.kept["routing"]
    return found


def _routing(costs: Costs) -> Routing:
    matrices, inputs = costs.source.matrices, costs.calibration.inputs
    places = {name: _place(info) for name, info in matrices.items()}
    routers = [n for n, info in matrices.items() if info.kind == "router" and n in inputs]
    stakes = costs.stakes(name for name in matrices if name in inputs) if routers else {}
    harms, reaches = [], []
    for router in routers:
        place, own = places[router], stakes[router]
        stacks: dict[str, list[Stake]] = {}
        for name, stake in stakes.items():
            if places[name][0] == place[0] and without_expert(name) != name:
                stacks.setdefault(without_expert(name), []).append(stake)
        before = sum(stake.kl for name, stake in stakes.items() if places[name] < place)
        if stacks and own.kl and before:
            harms.append(_harm([*stacks.values()], own.tokens))
            reaches.append(
                [1 / own.kl if n == router else (places[n] < place) / before for n in matrices]
            )
    return Routing(np.array(harms), np.array(reaches).reshape(len(harms), len(matrices)))


def _harm(stacks: Sequence[Sequence[Stake]], tokens: int) -> float:
    """How many tokens swap if the logits are Gaussian, times the loss of one expert for another."""
    experts, normal = len(stacks[0]), NormalDist()
    chosen = sum(stake.tokens for stake in stacks[0]) / tokens
    if not 0 < chosen < experts:
        return 0.0
    swaps = experts * normal.pdf(normal.inv_cdf(chosen / experts)) / math.sqrt(math.pi)
    all_lost = min(sum(stake.kl for stake in stack) for stack in stacks)
    return swaps * 2 * all_lost / chosen


def _place(info: MatrixInfo) -> tuple[float, int]:
    """Its turn in the forward pass."""
    if (layer := layer_and_role(info.name)[0]) is None:
        return (-1 if info.kind == "embedding" else math.inf), 0
    return layer, _ORDER.get(info.kind, len(_ORDER))
