"""The recipe with the least predicted KL within a size."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.checkpoints.fused import matching, whole_of
from workbench.checkpoints.names import Patterns, without_expert
from workbench.checkpoints.tensors import TensorSource
from workbench.checkpoints.wbk import weight_count
from workbench.core.errors import InputError, check_positive, warn
from workbench.core.sizes import Size, parse_size
from workbench.models.load import ModelSource
from workbench.weights.calibration.calibrate import Calibration
from workbench.weights.codecs.codec import Codec, check_codec
from workbench.weights.codecs.ggml import GgmlBlocks
from workbench.weights.lab.costs import Cost, Costs
from workbench.weights.lab.measure import model_bytes
from workbench.weights.lab.predict import costs_of
from workbench.weights.lab.recipe import Lines, Recipe, weights_only
from workbench.weights.lab.routing import Floats

_MOST_CODECS = 250  # the knapsack notes each choice in a byte
_PRICES, _ROUNDS = 120, 3

Picks = NDArray[np.intp]
Item = TypeVar("Item")
Option = TypeVar("Option")

_STEPS = 2**16


def allocate(
    model: ModelSource,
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
    costs = costs_of(model, calibration)
    budget = budget_of(costs.source, size, bits)
    return Candidates.of(costs, codecs, Recipe(fixed or ()), select, budget).within(budget)


def budget_of(source: TensorSource, size: Size | None, bits: float | None, weights: int = 0) -> int:
    """Return the bytes of a `size`, or of `bits` for so many `weights`; by default all."""
    if (size is None) == (bits is None):
        raise InputError("give one of size and bits")
    if bits is not None:
        check_positive("bits", bits)
        return math.floor(bits * (weights or weight_count(source)) / 8)
    return parse_size(size or 0)


@dataclass(frozen=True, eq=False)
class Candidates:
    """Each of the `groups` of matrices takes one of the `codecs`, of which the last is None.

    `sizes` and `kls` are [matrices, codecs], and a size is infinite where the codec is not offered.
    A matrix in no group counts by its last column. The `rest` is the bytes of all but the matrices.
    """

    costs: Costs
    codecs: Sequence[Codec | None]
    groups: Sequence[Sequence[str]]
    sizes: Floats
    kls: Floats
    rest: int
    fixed: Recipe = field(default_factory=Recipe)

    @classmethod
    def of(
        cls,
        costs: Costs,
        codecs: Codec | Iterable[Codec],
        fixed: Recipe,
        select: Patterns | None = None,
        budget: float = math.inf,
    ) -> "Candidates":
        """Cost every codec on every matrix that is free, unless the others exceed the `budget`."""
        weights_only(fixed, "allocating covers the weights")
        listed = list(codecs) if isinstance(codecs, Iterable) else [codecs]
        listed = [codec for codec in listed if codec is not None]
        for codec in listed:
            check_codec(codec)
        if not 0 < len(listed) <= _MOST_CODECS:
            raise InputError(f"need 1 to {_MOST_CODECS} codecs; got {len(listed)}")
        source, matrices = costs.source, costs.source.matrices
        taken = {
            whole_of(source, name) for each in fixed.patterns for name in matching(source, each)
        }
        covered = costs.engine.planned_calibration.inputs
        usual = [name for name in matrices if name in covered and matrices[name].kind != "router"]
        free = [n for n in (usual if select is None else source.select(select)) if n not in taken]
        is_gguf = all(isinstance(codec, GgmlBlocks) for codec in listed)
        groups: dict[str, list[str]] = {}
        for name in free:
            groups.setdefault(without_expert(name) if is_gguf else name, []).append(name)

        given = costs.of(fixed.codecs(source)) if taken else {}
        rest = model_bytes(costs.engine) - sum(info.nbytes for info in matrices.values())
        settled = sum((given.get(n) or matrices[n]).nbytes for n in matrices.keys() - set(free))
        if rest + settled > budget:
            raise InputError(
                f"{source.name}: {budget:,} bytes is out of reach; what is fixed, not selected or "
                f"not calibrated takes {rest + settled:,} bytes by itself"
            )
        _check_refusals(found := costs.options(dict.fromkeys(free, listed)))
        sizes = np.full((len(matrices), len(listed) + 1), np.inf)
        kls = np.zeros_like(sizes)
        for row, (name, info) in enumerate(matrices.items()):
            last = given.get(name) or Cost(info.nbytes, 0.0, 0.0)
            for column, cost in (*enumerate(found.get(name, ())), (-1, last)):
                if not isinstance(cost, str):
                    sizes[row, column], kls[row, column] = cost.nbytes, cost.kl
        return cls(costs, [*listed, None], [*groups.values()], sizes, kls, rest, fixed)

    @property
    def smallest(self) -> int:
        return self._nbytes(self._picks_of(self._summed(self.sizes).argmin(1)))

    def within(self, budget: int, penalties: Floats | float = 0.0) -> Recipe:
        """Return the recipe with the least predicted KL and `penalties` in `budget` bytes."""
        if budget < (least := self.smallest):
            raise InputError(
                f"{self._source.name}: {budget:,} bytes is out of reach; the smallest recipe from "
                f"these codecs takes {least:,} bytes, or "
                f"{math.ceil(800 * least / weight_count(self._source)) / 100} bits per weight"
            )
        nearest = min(self._hull, key=lambda picks: abs(self._nbytes(picks) - budget))
        sizes = self._summed(self.sizes)
        harms = self._summed(self.kls * self._margins(nearest)[:, None] + penalties)
        options = {
            group: {n: (int(sizes[group, n]), harms[group, n]) for n in np.flatnonzero(fits)}
            for group, fits in enumerate(np.isfinite(sizes))
        }
        chosen = cheapest(options, budget - least + int(sizes.min(1).sum()))
        codecs = {n: self.codecs[int(pick)] for at, pick in chosen.items() for n in self.groups[at]}
        lines = [*Recipe.of(codecs).items(), *self.fixed.items()]
        return Recipe(lines, f"allocated for {budget / 1e6:,.4g} MB")

    def frontier(self) -> pd.DataFrame:
        """Return the `bytes` and predicted `kl` of the best recipes, from small to large."""
        rows = [
            (self._nbytes(picks), self.costs.routing.whole(self._chosen(self.kls, picks)))
            for picks in self._hull
        ]
        table = pd.DataFrame(rows, columns=["bytes", "kl"]).sort_values(["bytes", "kl"])
        return table[~(table["kl"] >= table["kl"].cummin().shift())].reset_index(drop=True)

    @cached_property
    def _hull(self) -> list[Picks]:
        """The best picks at each of a range of prices for a byte."""
        sizes, kls = self._summed(self.sizes), self._summed(self.kls)
        saved = sizes[:, -1:] - sizes
        useful = (saved > 0) & (kls > 0)
        slopes = kls[useful] / saved[useful] if useful.any() else np.ones(1)
        low, high = np.quantile(slopes, [0.05, 1])
        hull = [self._picks_of(sizes.argmin(1))]
        for price in np.geomspace(100 * high, low, _PRICES):
            picks = hull[-1]
            for _ in range(_ROUNDS if len(self.costs.routing.harm) else 1):
                harms = self._summed(self.kls * self._margins(picks)[:, None])
                picks = self._picks_of((harms + price * sizes).argmin(1))
            hull.append(picks)
        return hull

    def _margins(self, picks: Picks) -> Floats:
        """Return what one more nat in each matrix would add in all, near this recipe."""
        return 1 + self.costs.routing.rates(self._chosen(self.kls, picks)) / 2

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
        return self.rest + int(self._chosen(self.sizes, picks).sum())

    @property
    def _source(self) -> TensorSource:
        return self.costs.source


def _check_refusals(found: Mapping[str, Sequence[object]]) -> None:
    """Refuse a codec that no matrix takes, and warn of a matrix that takes none."""
    for costs in zip(*found.values(), strict=True):
        if all(isinstance(cost, str) for cost in costs):
            raise InputError(str(costs[0]))
    if left := [costs[0] for costs in found.values() if all(isinstance(c, str) for c in costs)]:
        warn(f"{len(left)} matrices take none of the codecs, and stay as they are: {left[0]}")


def cheapest(
    options: Mapping[Item, Mapping[Option, tuple[int, float]]], budget: int
) -> dict[Item, Option]:
    """Each option is (bytes, cost). The `budget` must hold the smallest of every item.

    A common price per byte would leave a gap wherever one large item's next option does not fit.
    This tries every sum instead, on sizes rounded up to a 65,536th of what there is to spend.

    >>> cheapest({"a": {1: (1, 9.0), 5: (5, 1.0)}, "b": {1: (1, 9.0), 2: (2, 6.0)}}, 6)
    {'a': 5, 'b': 1}
    """
    least = {item: min(size for size, _ in own.values()) for item, own in options.items()}
    spare = budget - sum(least.values())
    unit = spare // _STEPS + 1
    room = spare // unit
    best, history = np.zeros(room + 1), []  # the least cost so far within each number of steps
    for item, own in options.items():
        steps = [-((least[item] - size) // unit) for size, _ in own.values()]
        totals = np.full((len(own), room + 1), np.inf)
        for total, step, (_, cost) in zip(totals, steps, own.values(), strict=True):
            total[step:] = best[: max(room + 1 - step, 0)] + cost
        best = totals.min(0)
        history.append((item, steps, totals.argmin(0).astype(np.uint8)))
    chosen: dict[Item, Option] = {}
    for item, steps, picks in reversed(history):
        chosen[item] = list(options[item])[picks[room]]
        room -= steps[picks[room]]
    chosen = {item: chosen[item] for item in options}
    while True:  # spend what the rounding of sizes left over
        now = {item: options[item][option] for item, option in chosen.items()}
        spare = budget - sum(size for size, _ in now.values())
        moves = [
            (now[item][1] - cost, item, option)
            for item, own in options.items()
            for option, (size, cost) in own.items()
            if size - now[item][0] <= spare and cost < now[item][1]
        ]
        if not moves:
            return chosen
        _, item, chosen[item] = max(moves, key=lambda move: move[0])
