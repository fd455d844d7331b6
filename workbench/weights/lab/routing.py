"""The KL from tokens that change expert, which no gradient sees.

Noise in a router's logits swaps a token's last expert for the runner-up whenever it exceeds the gap
between them. So the share of tokens that swap grows as the noise's RMS, not as its square, while
each swap does a fixed harm. This term therefore goes as the *root* of the second-order one, and
leads it for mild recipes. docs/recipes.md has the derivation.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from workbench.checkpoints.names import layer_and_role, without_expert
from workbench.checkpoints.tensors import MatrixInfo

Floats = NDArray[np.float64]

_ORDER = {"attention": 0, "router": 1}  # within a layer; the rest follows


@dataclass(frozen=True)
class Importance:
    """The second-order `kl` of losing a matrix, and of noise of its size; the `tokens` it saw."""

    kl: float
    noise_kl: float
    tokens: int


@dataclass(frozen=True, eq=False)
class Routing:
    """For each router, the `harm` of noise as large as its logits.

    `reach` is [routers, matrices]. Times a matrix's second-order KL, it gives the square of the
    relative noise that the matrix brings to the router.
    """

    harm: Floats
    reach: Floats

    def rates(self, kl: Floats) -> Floats:
        """Return what changes of expert add for each nat of a matrix's `kl`; at the margin half."""
        noise = np.sqrt(self.reach @ kl)
        per_square = np.divide(self.harm, noise, out=np.zeros_like(noise), where=noise > 0)
        return per_square @ self.reach

    def whole(self, kl: Floats) -> float:
        """Return the model's KL, given each matrix's second-order one."""
        return float(kl.sum() + self.harm @ np.sqrt(self.reach @ kl))

    @classmethod
    def of(cls, matrices: Mapping[str, MatrixInfo], known: Mapping[str, Importance]) -> "Routing":
        """Model the routers whose importance is `known`, over the matrices in their order."""
        places = {name: _place(info) for name, info in matrices.items()}
        harms, reaches = [], []
        for router in (name for name in known if matrices[name].kind == "router"):
            place, own = places[router], known[router]
            stacks: dict[str, list[Importance]] = {}
            for name, each in known.items():
                if places[name][0] == place[0] and without_expert(name) != name:
                    stacks.setdefault(without_expert(name), []).append(each)
            before = sum(each.kl for name, each in known.items() if places[name] < place)
            if stacks and own.kl and before:
                harms.append(_harm([*stacks.values()], own.tokens))
                reaches.append(
                    [1 / own.kl if n == router else (places[n] < place) / before for n in matrices]
                )
        return cls(np.array(harms), np.array(reaches).reshape(len(harms), len(matrices)))


def _harm(stacks: Sequence[Sequence[Importance]], tokens: int) -> float:
    """Return how many tokens swap if the logits are Gaussian, times the harm of one swap."""
    experts, normal = len(stacks[0]), NormalDist()
    chosen = sum(each.tokens for each in stacks[0]) / tokens
    if not 0 < chosen < experts:
        return 0.0
    swaps = experts * normal.pdf(normal.inv_cdf(chosen / experts)) / math.sqrt(math.pi)
    all_lost = min(sum(each.kl for each in stack) for stack in stacks)
    return swaps * 2 * all_lost / chosen


def _place(info: MatrixInfo) -> tuple[float, int]:
    """Return a matrix's turn in the forward pass."""
    if (layer := layer_and_role(info.name)[0]) is None:
        return (-1 if info.kind == "embedding" else math.inf), 0
    return layer, _ORDER.get(info.kind, len(_ORDER))
