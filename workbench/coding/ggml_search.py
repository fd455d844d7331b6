"""The inner loop of the ggml encoders: try many scales on one group of columns, and keep the best.

Each trial rounds the group column by column, passing its errors on, so a scale is judged by the
error that it really leaves. Every innermost loop runs over rows, and compiles to vector code.
"""

from typing import Any

import numpy as np
from gguf.quants import IQ4_NL

from workbench.coding.compiled import compiled
from workbench.coding.trellis import Floats

_TILE = 64  # rows at a time, so that a trial stays in the first-level cache
_CURVE = tuple(np.float32(level) for level in IQ4_NL.kvalues)


@compiled
def search(
    wanted: Floats,
    lower: Floats,
    start: Floats,
    units: Floats,
    limits: Floats,
    curved: bool,
    trials: Floats,
) -> tuple[Floats, Floats]:
    """Find levels for [columns, rows] `wanted`, and each row's scale and offset in `units`.

    They make lower·(wanted − values) small. `start` holds each row's plain scale and centre;
    `limits` the least and greatest scale, offset and level. A trial is a stretch of the scale, a
    shift of the centre in steps, and whether to start from the best so far.
    """
    width, rows = wanted.shape
    found, codes = np.empty((width, rows), np.float32), np.empty((2, rows), np.float32)
    wide, pairs = np.zeros((3, width, _TILE), np.float32), np.ones((7, 2, _TILE), np.float32)
    tile, errors, levels = wide[0], wide[1], wide[2]
    base, unit, code, best, grid, spare = pairs[0], pairs[1], pairs[2], pairs[3], pairs[4], pairs[5]
    cost, least = pairs[6, 0], pairs[6, 1]
    middle = (limits[2, 0] + limits[2, 1]) / np.float32(2)
    feedback, costs = np.zeros((width, width), np.float32), np.zeros(width, np.float32)
    for k in range(width):
        costs[k] = (lower[k, k] / lower[0, 0]) ** 2
        for j in range(k):
            feedback[k, j] = lower[k, j] / lower[k, k]
    for first in range(0, rows, _TILE):
        count = min(_TILE, rows - first)
        _copy(wanted, first, tile, 0, count)
        _copy(start, first, base, 0, count)
        _copy(units, first, unit, 0, count)
        for number in range(len(trials) + 1):
            if number == len(trials):  # once more with the best, for its levels
                _copy(best, 0, code, 0, _TILE)
            else:
                stretch, shift = trials[number, 0], trials[number, 1]
                if trials[number, 2]:
                    for r in range(_TILE):
                        base[0, r] = best[0, r] * unit[0, r]
                        base[1, r] = best[1, r] * unit[1, r] + middle * base[0, r]
                for r in range(_TILE):
                    scale = base[0, r] * stretch / unit[0, r]
                    code[0, r] = _whole(scale, limits[0, 0], limits[0, 1])
                    offset = base[1, r] + (shift - middle) * code[0, r] * unit[0, r]
                    code[1, r] = _whole(offset / unit[1, r], limits[1, 0], limits[1, 1])
            for r in range(_TILE):
                grid[0, r], grid[1, r] = code[0, r] * unit[0, r], code[1, r] * unit[1, r]
            _trial(tile, feedback, costs, grid, limits[2], curved, spare, errors, levels, cost)
            for r in range(_TILE):
                if number == 0 or cost[r] < least[r]:
                    least[r], best[0, r], best[1, r] = cost[r], code[0, r], code[1, r]
        _copy(levels, 0, found, first, count)
        _copy(best, 0, codes, first, count)
    return found, codes


@compiled
def _trial(
    wanted: Floats,
    feedback: Floats,
    costs: Floats,
    grid: Floats,
    reach: Floats,
    curved: bool,
    spare: Floats,
    errors: Floats,
    levels: Floats,
    cost: Floats,
) -> None:
    """Round to a `grid` of scales and offsets, filling in `errors`, `levels` and `cost`."""
    scale, offset, target, inverse = grid[0], grid[1], spare[0], spare[1]
    low, high = reach[0], reach[1]
    for r in range(_TILE):
        inverse[r] = np.float32(1) / scale[r] if scale[r] else np.float32(0)
        cost[r] = 0
    for k in range(len(wanted)):
        for r in range(_TILE):
            target[r] = wanted[k, r] - offset[r]
        for j in range(0, k, 4):  # four at once saves stores; `feedback` is zero from k on
            a, b, c, d = feedback[k, j], feedback[k, j + 1], feedback[k, j + 2], feedback[k, j + 3]
            for r in range(_TILE):
                total = target[r] + a * errors[j, r] + b * errors[j + 1, r]
                target[r] = total + c * errors[j + 2, r] + d * errors[j + 3, r]
        if curved:
            for r in range(_TILE):
                levels[k, r] = _on_curve(target[r] * inverse[r])
        else:
            for r in range(_TILE):
                levels[k, r] = _whole(target[r] * inverse[r], low, high)
        price = costs[k]
        for r in range(_TILE):
            value = levels[k, r] * scale[r]
            miss = target[r] - value
            cost[r] += price * miss * miss
            errors[k, r] = wanted[k, r] - offset[r] - value


@compiled
def _whole(value: float, low: float, high: float) -> Any:
    return min(max(np.rint(value), low), high)


@compiled
def _on_curve(value: float) -> np.float32:
    level = _CURVE[0]
    for i in range(1, 16):
        level = _CURVE[i] if value + value > _CURVE[i - 1] + _CURVE[i] else level
    return level


@compiled
def _copy(source: Floats, read: int, target: Floats, write: int, count: int) -> None:
    """Copy `count` columns. numba's own slice assignment is slower, and slow to compile."""
    for k in range(len(source)):
        into, out_of = target[k, write:], source[k, read:]
        for r in range(count):
            into[r] = out_of[r]
