"""Trellis-coded rounding: the precision of a grid of half steps at about the bytes of whole ones.

Down each column, a machine with eight states says which grid an entry uses: whole steps in even
states; in odd states, the half steps between them, and zero. The parity of the entry's level
picks the next state. The encoder searches for the best path, and the decoder just follows it.
The machine is Ungerboeck's; it and `RUN` are part of the `.wbk` format.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer[Any]]

RUN = 128  # rows after which a path starts again from state 0
NEXT_STATE = np.array([[(s >> 1) ^ (5 * (s & 1)) ^ (2 * p) for p in (0, 1)] for s in range(8)])

# The two ways into each state, as [way, state]: where from, and on which grid and parity.
_SOURCE, _PARITY = np.divmod(NEXT_STATE.ravel().argsort(kind="stable").reshape(8, 2).T, 2)
_BRANCH = 2 * (_SOURCE & 1) + _PARITY
_GRID_OF, _PARITY_OF = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], np.float32)[..., None]


def follow(levels: Integers) -> Floats:
    """The value of each entry of a matrix of levels, in steps.

    >>> follow(np.array([[1], [2], [-2], [0]]))[:, 0].tolist()
    [1.0, 2.0, -1.5, 0.0]
    """
    values = np.empty(levels.shape, np.float32)
    state = np.zeros(levels[::RUN].shape, np.uint8)
    for row in range(min(RUN, len(levels))):
        level = levels[row::RUN]
        state = state[: len(level)]
        odd = state & 1
        values[row::RUN] = level - np.float32(0.5) * (np.sign(level) * odd)
        state = (state >> 1) ^ (5 * odd) ^ (2 * (level & 1)).astype(np.uint8)
    return values


def search(targets: Floats, price: Floats) -> tuple[Floats, Floats]:
    """The levels and values that minimise the sum of error² + price · level²."""
    sizes, price = _side_by_side(np.abs(targets)), _side_by_side(price)[:, None]
    # For each grid and parity, the best level that it offers: [row, branch, path].
    wanted = (sizes[:, None] + _GRID_OF / 2) / (1 + price)
    offers = 2 * np.rint((wanted - _PARITY_OF) / 2).clip(0) + _PARITY_OF
    costs = np.square((offers - _GRID_OF / 2).clip(0) - sizes[:, None]) + price * np.square(offers)
    total = np.full((8, sizes.shape[1]), np.inf, np.float32)
    total[0] = 0
    second_way = np.empty((len(sizes), *total.shape), bool)
    for cost, choice in zip(costs, second_way, strict=True):
        first, second = total.take(_SOURCE, 0) + cost.take(_BRANCH, 0)
        np.less(second, first, out=choice)
        total = np.minimum(first, second)
    paths, state = np.arange(sizes.shape[1]), total.argmin(0)
    ways = np.empty(sizes.shape, np.intp)
    for choice, way in zip(second_way[::-1], ways[::-1], strict=True):
        np.add(state, 8 * choice[state, paths], out=way)
        state = _SOURCE.take(way)
    branches = _BRANCH.take(ways)
    levels = np.take_along_axis(offers, branches[:, None], 1)[:, 0]
    values = (levels - np.float32(0.5) * (branches > 1)).clip(0)
    signs = np.where(targets < 0, np.float32(-1), np.float32(1))
    return _stacked(levels, targets.shape) * signs, _stacked(values, targets.shape) * signs


def nearest(targets: Floats, price: Floats) -> tuple[Floats, Floats]:
    """What `search` replaces: each entry in turn takes its nearest level, with no look ahead."""
    sizes, levels = np.abs(targets), np.empty(targets.shape, np.int32)
    state = np.zeros(levels[::RUN].shape, np.intp)
    for row in range(min(RUN, len(levels))):
        size, shrink = sizes[row::RUN], 1 + price[row::RUN]
        state = state[: len(size)]
        half = (state & 1) / 2
        levels[row::RUN] = np.rint((size + half) / shrink) * (size * 4 > shrink)
        state = NEXT_STATE[state, levels[row::RUN] & 1]
    levels *= np.where(targets < 0, -1, 1)
    return levels.astype(np.float32), follow(levels)


def _side_by_side(matrix: Floats) -> Floats:
    """Every run as a column, so that all are searched at once."""
    length = min(RUN, len(matrix))
    if spare := -len(matrix) % length:
        matrix = np.concatenate([matrix, np.zeros_like(matrix[:spare])])
    return matrix.reshape(-1, length, matrix.shape[1]).swapaxes(0, 1).reshape(length, -1)


def _stacked(runs: Floats, shape: tuple[int, ...]) -> Floats:
    return runs.reshape(len(runs), -1, shape[1]).swapaxes(0, 1).reshape(-1, shape[1])[: shape[0]]
