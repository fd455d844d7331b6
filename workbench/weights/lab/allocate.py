"""The recipe with the least predicted KL within a size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.checkpoints.names import Patterns, without_expert
from workbench.checkpoints.tensors import TensorSource
from workbench.core.errors import InputError, check_positive, warn
from workbench.core.sizes import Size, parse_size
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.codecs.codec import Codec, check_codec
from workbench.weights.codecs.ggml import Ggml, SearchedGgml
from workbench.weights.lab.costs import Costs
from workbench.weights.lab.recipe import Lines, Recipe, matching
from workbench.weights.lab.routing import Floats, routing
from workbench.weights.matrix import Source
from workbench.weights.quantize.knapsack import cheapest

_MOST_CODECS = 250  # the knapsack notes each choice in a byte
_PRICES, _ROUNDS = 120, 3

Picks = NDArray[np.intp]


def allocate(
    model: Source,
    codecs: Codec | Iterable[Codec],
    calibration: Calibration,
    *,
    size: Size | None = None,
    bits: float | None = None,
    fixed: Lines = (),
    select: Patterns | None = None,
) -> Recipe:
    """Give each matrix one of the `codecs`, or leave it, for the least predicted KL.

    The whole model takes at most `size` bytes, or `bits` per weight. The lines of `fixed` stand.
    By default, every other calibrated matrix is chosen for, except the routers. A codec is not
    offered to a matrix that it refuses. If all are llama.cpp's types, a stack's experts get the
    same one, so that the recipe can be written as GGUF.
    """
    costs = Costs(model, calibration)
    budget = budget_of(costs, size, bits)
    menu = Menu.of(costs, codecs, Recipe(fixed or ()), select)
    menu.check_fixed(budget)
    return menu.within(budget)


def budget_of(costs: Costs, size: Size | None, bits: float | None) -> int:
    if (size is None) == (bits is None):
        raise InputError("give one of size and bits")
    if bits is not None:
        check_positive("bits", bits)
        return math.floor(bits * costs.weights / 8)
    return parse_size(size or 0)


@dataclass(frozen=True, eq=False)
class Menu:
    """Each of the `groups` of matrices takes one of the `codecs`, of which the last is None."""

    costs: Costs
    codecs: Sequence[Codec | None]
    groups: Sequence[Sequence[str]]
    fixed: Recipe

    @classmethod
    def of(
        cls, costs: Costs, codecs: Codec | Iterable[Codec], fixed: Recipe, select: Patterns | None
    ) -> "Menu":
        listed = list(codecs) if isinstance(codecs, Iterable) else [codecs]
        listed = [codec for codec in listed if codec is not None]
        for codec in listed:
            check_codec(codec)
        if not 0 < len(listed) <= _MOST_CODECS:
            raise InputError(f"need 1 to {_MOST_CODECS} codecs; got {len(listed)}")
        source, covered = costs.source, costs.calibration.inputs
        taken = fixed.resolve(lambda pattern: matching(source, pattern))
        usual = [n for n, i in source.matrices.items() if n in covered and i.kind != "router"]
        is_gguf = all(isinstance(codec, Ggml | SearchedGgml) for codec in listed)
        groups: dict[str, list[str]] = {}
        for name in usual if select is None else source.select(select):
            if name not in taken:
                groups.setdefault(without_expert(name) if is_gguf else name, []).append(name)
        return cls(costs, [*listed, None], [*groups.values()], fixed)

    def check_fixed(self, budget: int) -> None:
        """Before the long work."""
        free = {name for group in self.groups for name in group}
        fixed, matrices = self.costs.of(self.fixed.codecs(self._source)), self._source.matrices
        rest = sum((fixed.get(n) or i).nbytes for n, i in matrices.items() if n not in free)
        if (rest := rest + self.costs.other_bytes) > budget:
            raise InputError(
                f"{self._source.name}: {budget:,} bytes is out of reach; what is fixed, not "
                f"selected or not calibrated takes {rest:,} bytes by itself"
            )

    @property
    def smallest(self) -> int:
        return self._nbytes(self._picks_of(self._summed(self._table[0]).argmin(1)))

    def within(self, budget: int) -> Recipe:
        if budget < (least := self.smallest):
            raise InputError(
                f"{self._source.name}: {budget:,} bytes is out of reach; the smallest recipe from "
                f"these codecs takes {least:,} bytes, or "
                f"{math.ceil(800 * least / self.costs.weights) / 100} bits per weight"
            )
        nearest = min(self._hull, key=lambda picks: abs(self._nbytes(picks) - budget))
        sizes = self._summed(self._table[0])
        harms = self._summed(self._table[1] * self._margins(nearest)[:, None])
        options = {
            group: {n: (int(sizes[group, n]), harms[group, n]) for n in np.flatnonzero(fits)}
            for group, fits in enumerate(np.isfinite(sizes))
        }
        chosen = cheapest(options, budget - least + int(sizes.min(1).sum()))
        codecs = {n: self.codecs[int(pick)] for at, pick in chosen.items() for n in self.groups[at]}
        lines = [*Recipe.of(codecs).items(), *self.fixed.items()]
        return Recipe(lines, f"allocated for {budget / 1e6:,.4g} MB")

    def frontier(self) -> pd.DataFrame:
        """The `bytes` and predicted `kl` of the best recipes, from the smallest to the largest."""
        rows = [
            (self._nbytes(picks), routing(self.costs).whole(self._chosen(self._table[1], picks)))
            for picks in self._hull
        ]
        table = pd.DataFrame(rows, columns=["bytes", "kl"]).sort_values(["bytes", "kl"])
        return table[~(table["kl"] >= table["kl"].cummin().shift())].reset_index(drop=True)

    @cached_property
    def _table(self) -> tuple[Floats, Floats]:
        """Bytes and second-order KL, as [matrices, codecs]. What is fixed stands in for None."""
        matrices, offered = self._source.matrices, [c for c in self.codecs if c is not None]
        found = self.costs.options({name: offered for group in self.groups for name in group})
        fixed = self.costs.of(self.fixed.codecs(self._source))
        sizes, kls = np.full((len(matrices), len(self.codecs)), np.inf), []
        for row, (name, info) in zip(sizes, matrices.items(), strict=True):
            row[-1] = (fixed.get(name) or info).nbytes
            kls.append([0.0] * len(offered) + [fixed[name].kl if name in fixed else 0.0])
            for number, cost in enumerate(found.get(name, ())):
                if not isinstance(cost, str):
                    row[number], kls[-1][number] = cost.nbytes, cost.kl
        _check_refusals(found)
        return sizes, np.array(kls)

    @cached_property
    def _hull(self) -> list[Picks]:
        """The best picks at each of a range of prices for a byte."""
        sizes, kls = self._summed(self._table[0]), self._summed(self._table[1])
        saved = sizes[:, -1:] - sizes
        useful = (saved > 0) & (kls > 0)
        slopes = kls[useful] / saved[useful] if useful.any() else np.ones(1)
        low, high = np.quantile(slopes, [0.05, 1])
        hull = [self._picks_of(sizes.argmin(1))]
        for price in np.geomspace(100 * high, low, _PRICES):
            picks = hull[-1]
            for _ in range(_ROUNDS if len(routing(self.costs).harm) else 1):
                harms = self._summed(self._table[1] * self._margins(picks)[:, None])
                picks = self._picks_of((harms + price * sizes).argmin(1))
            hull.append(picks)
        return hull

    def _margins(self, picks: Picks) -> Floats:
        """What one more nat in each matrix would add in all, near this recipe."""
        return 1 + routing(self.costs).rates(self._chosen(self._table[1], picks)) / 2

    @cached_property
    def _members(self) -> tuple[Picks, Picks]:
        """The row of each matrix that is chosen for, and its group."""
        rows = {name: number for number, name in enumerate(self._source.matrices)}
        pairs = [(rows[name], at) for at, group in enumerate(self.groups) for name in group]
        listed = np.array(pairs, np.intp).reshape(-1, 2)
        return listed[:, 0], listed[:, 1]

    def _summed(self, values: Floats) -> Floats:
        rows, groups = self._members
        sums = np.zeros((len(self.groups), len(self.codecs)))
        np.add.at(sums, groups, values[rows])
        return sums

    def _picks_of(self, by_group: Picks) -> Picks:
        rows, groups = self._members
        picks = np.full(len(self._source.matrices), -1, np.intp)
        picks[rows] = by_group[groups]
        return picks

    def _chosen(self, values: Floats, picks: Picks) -> Floats:
        return values[np.arange(len(picks)), picks]

    def _nbytes(self, picks: Picks) -> int:
        return self.costs.other_bytes + int(self._chosen(self._table[0], picks).sum())

    @property
    def _source(self) -> TensorSource:
        return self.costs.source


def _check_refusals(found: Mapping[str, Sequence[object]]) -> None:
    """A codec that no matrix takes is a mistake; a matrix that takes none is only a pity."""
    for costs in zip(*found.values(), strict=True):
        if all(isinstance(cost, str) for cost in costs):
            raise InputError(str(costs[0]))
    if left := [costs[0] for costs in found.values() if all(isinstance(c, str) for c in costs)]:
        warn(f"{len(left)} matrices take none of the codecs, and stay as they are: {left[0]}")
