"""A matrix of whole numbers, its step sizes, and their bytes. This layout is part of `.wbk`.

Each row and column has a size, and each entry is coded with the table for the sum of its two.
Version 1 is only read.
"""

import struct
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.coding import ans, tables
from workbench.coding.compiled import compiled
from workbench.coding.trellis import Flags, Floats, Integers
from workbench.core.errors import InputError

LARGEST_LEVEL = 2**15 - 1
PER_OCTAVE = 4  # finer steps and classes cost more to store than they save
MOST_EXPONENT = 127
OUTLIER = 16  # times the size that 99 % of the entries stay under

_HEAD = struct.Struct("<f4hH")
_PAIRED_FROM = 2**16  # entries; a second state takes 12 more bytes
_ONE_CLASS = np.zeros(1, np.int32)


@dataclass(frozen=True, eq=False)
class Grid:
    """A quantized matrix: entry (i, k) is its level · step · 2^((rows[i] + columns[k]) / 4).

    The levels follow the trellis down each column, but for the `resting` rows.
    """

    levels: Integers
    step: float
    rows: Integers
    columns: Integers
    resting: Flags

    def values(self) -> Tensor:
        with np.errstate(over="ignore", invalid="ignore"):  # whoever uses them names the tensor
            rows = (self.step * octaves(self.rows)).astype(np.float32)
        return torch.from_numpy(_scaled(self.levels, rows, octaves(self.columns).astype("f4")))


def octaves(exponents: Integers) -> NDArray[np.float64]:
    return np.exp2(exponents / PER_OCTAVE)


def exponents(sizes: NDArray[Any]) -> Integers:
    """Round positive numbers to the nearest quarter-octave, and return the exponents."""
    rounded = np.rint(PER_OCTAVE * np.log2(sizes)).clip(-MOST_EXPONENT, MOST_EXPONENT)
    return np.asarray(rounded, np.int16)


def pack(grid: Grid) -> bytes:
    levels = np.ascontiguousarray(grid.levels, np.int16)
    row_sizes, column_sizes = _sizes(levels)
    # A size plus its exponent is that of the weights themselves, which varies less.
    vectors = [grid.rows, grid.columns, row_sizes + grid.rows, column_sizes + grid.columns]
    centres = [int(np.sort(vector)[len(vector) // 2]) for vector in vectors]
    runs = [vector - centre for vector, centre in zip(vectors, centres, strict=True)]
    parts: list[tuple[Integers, Integers, Integers]] = [
        (2 * run[None].astype(np.int16), _ONE_CLASS, np.zeros(len(run), np.int32))
        for run in (*runs, grid.resting)
    ]
    parts.append((levels, _classes(row_sizes), _classes(column_sizes)))
    stack, named = ans.Stack(paired=levels.size >= _PAIRED_FROM), b""
    for part in reversed(parts):
        counts = _histograms(*part, tables.BIN_OF)
        chosen = tables.best(counts[is_used := counts.any(1)])
        stack.push(*part, _model(chosen, is_used))
        named = chosen.tobytes() + named
    # The step's sign tells this layout from version 1's.
    return _HEAD.pack(-grid.step, *centres, len(named) // 2 - len(runs)) + named + bytes(stack)


def unpack(data: bytes, shape: tuple[int, int]) -> Grid:
    if len(data) < _HEAD.size:
        raise InputError("corrupt: a coded matrix is cut short")
    step, *centres, count = _HEAD.unpack_from(data)
    start, is_version_1 = _HEAD.size + 2 * (len(centres) + count), not np.signbit(step)
    if start > len(data) or (len(data) - start) % 4 or data[start:][-4:] == bytes(4):
        raise InputError("corrupt: a coded matrix has the wrong length")
    named = np.frombuffer(data[_HEAD.size : start], np.uint8).reshape(-1, 2)
    if (named[:, 1] >> 4 >= len(tables.TAIL_POWERS)).any():
        raise InputError("corrupt: a coded matrix names an unknown table")
    unread = iter(named)
    stack = ans.Stack(
        paired=not is_version_1 and shape[0] * shape[1] >= _PAIRED_FROM, data=data[start:]
    )

    def take(length: int) -> Integers:
        table, levels = next(unread), np.empty((1, length), np.int32 if is_version_1 else np.int16)
        odds = _model_v1(table.tobytes()) if is_version_1 else _model(table[None], [True])
        stack.pop(levels, _ONE_CLASS, np.zeros(length, np.int32), np.ones(1, bool), odds)
        return np.right_shift(levels, 1, out=levels).ravel()

    vectors = list(map(take, shape * 2))  # a false shape runs out of bytes before any is widened
    rows, columns, row_sizes, column_sizes = (
        vector.astype(np.int32) + centre for vector, centre in zip(vectors, centres, strict=True)
    )
    if not is_version_1:
        row_sizes, column_sizes = row_sizes - rows, column_sizes - columns
    if max(np.abs(v).max() for v in (rows, columns, row_sizes, column_sizes)) > MOST_EXPONENT:
        raise InputError("corrupt: a coded matrix has impossible scales")
    row_classes, column_classes = _classes(row_sizes), _classes(column_sizes)
    members = np.convolve(np.bincount(row_classes), np.bincount(column_classes))
    if np.count_nonzero(members) != count - (not is_version_1):
        raise InputError("corrupt: a coded matrix has the wrong number of tables")
    if is_version_1:
        by_class = np.concatenate([take(length) for length in members[members > 0]])
        levels = _half_steps_v1(by_class, members.cumsum() - members, row_classes, column_classes)
        grid = Grid(levels, step / 2, rows, columns, np.ones(len(rows), bool))
    else:
        resting = take(len(rows)) != 0
        levels, odds = np.empty(shape, np.int16), _model(named[len(centres) + 1 :], members > 0)
        stack.pop(levels, row_classes, column_classes, resting, odds)
        grid = Grid(levels, -step, rows, columns, resting)
    if not stack.is_empty:
        raise InputError("corrupt: a coded matrix has bytes left over")
    return grid


def _model(named: Integers, is_used: Any) -> ans.EntropyModel:
    """Build the model from the `named` tables, of which an empty class has none."""
    every = np.zeros((len(is_used), 2), np.uint8)
    every[is_used] = named
    return ans.model(*tables.shares(every))


def _classes(sizes: Integers) -> Integers:
    return np.asarray(sizes - sizes.min(), np.int32)


def _sizes(levels: Integers) -> tuple[Integers, Integers]:
    """Return row and column exponents that together give each entry's expected magnitude."""
    # Magnitudes, since squares would let one outlier claim its row.
    some = np.sort(np.abs(levels.ravel()[:: levels.size // 4093 + 1]))
    most = OUTLIER * (int(some[len(some) * 99 // 100 - 1]) + 1)
    rows, columns = _mean_magnitudes(levels, np.float32(most))
    # A few entries say too little about their row or column to repay a size of its own.
    return (
        exponents(rows if len(columns) >= 24 else np.ones_like(rows)),
        exponents(columns if len(rows) >= 24 else np.ones_like(columns)),
    )


@compiled
def _mean_magnitudes(levels: Integers, most: np.float32) -> tuple[Floats, Floats]:
    """Return each row's mean size, and each column's relative to it. The 0.3 keeps both above 0."""
    height, width = levels.shape
    rows, columns = np.empty(height, np.float32), np.full(width, 0.3 / height, np.float32)
    sizes = np.empty(width, np.float32)
    for i in range(height):
        total = 0
        for k in range(width):
            size = min(abs(np.int32(levels[i, k])), np.int32(most))
            total += int(size)
            sizes[k] = size
        rows[i] = (total + 0.3) / width
        share = np.float32(1 / (rows[i] * height))
        for k in range(width):
            columns[k] += sizes[k] * share
    return rows, columns


@compiled
def _histograms(levels: Integers, rows: Integers, columns: Integers, bin_of: Integers) -> Integers:
    counts = np.zeros((rows.max() + columns.max() + 1, bin_of[-1] + 1), np.int64)
    for i in range(len(rows)):
        for k in range(len(columns)):
            counts[np.uint32(rows[i] + columns[k]), bin_of[np.uint16(abs(levels[i, k]))]] += 1
    return counts


@compiled
def _scaled(levels: Integers, rows: Floats, columns: Floats) -> Floats:
    values = np.empty(levels.shape, np.float32)
    for i in range(len(rows)):
        for k in range(len(columns)):
            values[i, k] = np.float32(levels[i, k]) * rows[i] * columns[k]
    return values


@lru_cache(maxsize=1024)
def _model_v1(table: bytes) -> ans.EntropyModel:
    """Build a version 1 table. Its whole steps are read as the even ones among half steps."""
    reach, power = (1 << (table[1] & 15)) - 1, tables.TAIL_POWERS[table[1] >> 4]
    spread = int(tables.spread(table[0]))
    peak, half = spread**power << 32, [1 << 32]
    while len(half) <= reach and half[-1]:
        half.append(peak // (spread + (len(half) ** 2 << 16)) ** power)
    half += [0] * (reach + 1 - len(half))
    weights = np.array([*half[:0:-1], *half], np.int64)
    return ans.model(tables.normalize(weights), np.array([len(weights)]))


@compiled
def _half_steps_v1(
    by_class: Integers, cursors: Integers, rows: Integers, columns: Integers
) -> Integers:
    """Turn levels stored class by class into half steps, by a trellis of 8 states, in 128s.

    In an odd state, a level other than zero stands half a step nearer to zero.
    """
    levels, machines = np.empty((len(rows), len(columns)), np.int32), np.zeros_like(columns)
    for i in range(len(rows)):
        if i % 128 == 0:
            machines[:] = 0
        for k in range(len(columns)):
            level, odd = by_class[cursors[rows[i] + columns[k]]], machines[k] & 1
            cursors[rows[i] + columns[k]] += 1
            levels[i, k] = 2 * level - np.sign(level) * odd
            machines[k] = (machines[k] >> 1) ^ (5 * odd) ^ (2 * (level & 1))
    return levels
