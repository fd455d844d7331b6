"""A matrix of whole numbers, its step sizes, and their bytes. This layout is part of `.wbk`.

Each entry is coded with a table for its size class: its row's level plus its column's. A table is
a Student's t curve worked out in whole numbers, so it is the same on every machine.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import constriction
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.coding import trellis
from workbench.coding.trellis import Integers
from workbench.core.errors import InputError

LARGEST_LEVEL = 2**15 - 1
PER_OCTAVE = 4  # finer steps and classes cost more to store than they save
MOST_EXPONENT = 127
OUTLIER = 16  # times the size that 99 % of the entries stay under

_PRECISION = 2**24  # constriction's
_TAIL_POWERS = (1, 2, 3, 4, 6, 10, 20, 48)
_ENTRIES_AT_ONCE = 2**22
_HEAD = struct.Struct("<f4hH")


@dataclass(frozen=True, eq=False)
class Grid:
    """Entry (i, k) stands for its trellis value · step · 2^((rows[i] + columns[k]) / 4)."""

    levels: Integers
    step: float
    rows: Integers
    columns: Integers

    def values(self) -> Tensor:
        values = trellis.follow(self.levels)
        with np.errstate(over="ignore", invalid="ignore"):  # whoever uses them names the tensor
            values *= (self.step * octaves(self.rows)).astype(np.float32)[:, None]
            values *= octaves(self.columns).astype(np.float32)
        return torch.from_numpy(values)


def octaves(exponents: Integers) -> NDArray[np.float64]:
    return np.exp2(exponents / PER_OCTAVE)


def exponents(sizes: NDArray[Any]) -> Integers:
    """The nearest quarter-octaves to positive numbers."""
    rounded = np.rint(PER_OCTAVE * np.log2(sizes)).clip(-MOST_EXPONENT, MOST_EXPONENT)
    return np.asarray(rounded, np.int16)


def pack(grid: Grid) -> bytes:
    row_levels, column_levels = _size_levels(grid.levels)
    counts, ordered = _counts(row_levels, column_levels), np.empty(grid.levels.size, np.int16)
    for rows, places, stored in _by_class(row_levels, column_levels):
        ordered[stored] = grid.levels[rows].ravel()[places]
    vectors = [grid.rows, grid.columns, row_levels, column_levels]
    centres = [int(np.median(vector)) for vector in vectors]
    runs = [vector - centre for vector, centre in zip(vectors, centres, strict=True)]
    runs += np.split(ordered, counts.cumsum()[:-1])
    tables = [_best_table(run) for run in runs]
    coder = constriction.stream.stack.AnsCoder()
    for run, table in zip(runs[::-1], tables[::-1], strict=True):
        if reach := _reach(table):
            coder.encode_reverse(run.astype(np.int32) + reach, _model(table))
    head = _HEAD.pack(grid.step, *centres, len(counts))
    return head + b"".join(tables) + bytes(coder.get_compressed().astype("<u4"))


def unpack(data: bytes, shape: tuple[int, int]) -> Grid:
    if len(data) < _HEAD.size:
        raise InputError("corrupt: a coded matrix is cut short")
    step, *centres, classes = _HEAD.unpack_from(data)
    start = _HEAD.size + 2 * (len(centres) + classes)
    if start > len(data) or (len(data) - start) % 4 or data[start:][-4:] == bytes(4):
        raise InputError("corrupt: a coded matrix has the wrong length")
    tables = (data[at : at + 2] for at in range(_HEAD.size, start, 2))
    coder = constriction.stream.stack.AnsCoder(np.frombuffer(data[start:], "<u4").astype("u4"))

    def take(count: int) -> Integers:
        table = next(tables)
        reach = _reach(table)
        return coder.decode(_model(table), count) - reach if reach else np.zeros(count, np.int32)

    rows, columns, row_levels, column_levels = (
        take(count) + centre for count, centre in zip(shape * 2, centres, strict=True)
    )
    if max(np.abs(v).max() for v in (rows, columns, row_levels, column_levels)) > MOST_EXPONENT:
        raise InputError("corrupt: a coded matrix has impossible scales")
    counts = _counts(row_levels, column_levels)
    if len(counts) != classes:
        raise InputError("corrupt: a coded matrix has the wrong number of tables")
    ordered, levels = np.empty(math.prod(shape), np.int16), np.empty(shape, np.int16)
    for members in np.split(ordered, counts.cumsum()[:-1]):
        members[:] = take(len(members))
    for part, places, stored in _by_class(row_levels, column_levels):
        levels[part].ravel()[places] = ordered[stored]
    if not coder.is_empty():
        raise InputError("corrupt: a coded matrix has bytes left over")
    return Grid(levels, step, rows, columns)


def _size_levels(levels: Integers) -> tuple[Integers, Integers]:
    """Row and column sizes whose product is near each entry's expected magnitude."""
    # Magnitudes, since squares would let one outlier claim its row. The 0.3 is for all-zero rows.
    sizes = np.abs(levels)
    usual = int(np.quantile(sizes.ravel()[:: sizes.size // 4093 + 1], 0.99)) + 1
    np.minimum(sizes, min(OUTLIER * usual, LARGEST_LEVEL), out=sizes)
    rows = sizes.mean(1, np.float32) + 0.3 / sizes.shape[1]
    columns = np.einsum("i,ik->k", 1 / rows, sizes) / len(rows) + 0.3 / len(rows)
    rows = np.einsum("ik,k->i", sizes, 1 / columns) / len(columns) + 0.3 / len(columns)
    # A few entries say too little about their row or column to repay a level of its own.
    return (
        exponents(rows if len(columns) >= 24 else np.ones_like(rows)),
        exponents(columns if len(rows) >= 24 else np.ones_like(columns)),
    )


def _counts(rows: Integers, columns: Integers) -> Integers:
    """Of the entries in each class that has any."""
    counts = np.convolve(np.bincount(rows - rows.min()), np.bincount(columns - columns.min()))
    return counts[counts > 0]


def _by_class(rows: Integers, columns: Integers) -> Iterator[tuple[slice, Integers, slice]]:
    """Entries are stored class by class, and within a class in reading order.

    Gives some rows, the flat places of one class in them, and where those entries are stored.
    """
    rows, columns = rows - rows.min(), columns - columns.min()
    counts = np.convolve(np.bincount(rows), np.bincount(columns))
    kind, cursors = np.min_scalar_type(len(counts)), (counts.cumsum() - counts).tolist()
    height = max(1, _ENTRIES_AT_ONCE // len(columns))
    for part in (slice(top, top + height) for top in range(0, len(rows), height)):
        order = (
            (rows[part].astype(kind)[:, None] + columns.astype(kind)).ravel().argsort(kind="stable")
        )
        ends = np.convolve(np.bincount(rows[part]), np.bincount(columns)).cumsum().tolist()
        for number, (start, stop) in enumerate(pairwise([0, *ends])):
            if start < stop:
                cursors[number] += stop - start
                yield (
                    part,
                    order[start:stop],
                    slice(cursors[number] - stop + start, cursors[number]),
                )


def _reach(table: bytes) -> int:
    """A table is two bytes: its width; then its tail (high four bits) and its reach in bits."""
    return (1 << (table[1] & 15)) - 1


def frequencies(table: bytes) -> list[int]:
    """Out of 2²⁴, for each symbol from -reach to reach: proportional to (w + k²)^-power."""
    if table[1] >> 4 >= len(_TAIL_POWERS):
        raise InputError("corrupt: a coded matrix names an unknown table")
    reach, power = _reach(table), _TAIL_POWERS[table[1] >> 4]
    # 2¹⁶·w, where w is 2^(width/6 - 10) taken as straight between powers of two.
    spread = (6 + table[0] % 6) * 2 ** (table[0] // 6 + 6) // 6
    peak, half = spread**power << 32, [1 << 32]
    while len(half) <= reach and half[-1]:
        half.append(peak // (spread + (len(half) ** 2 << 16)) ** power)
    half += [0] * (reach + 1 - len(half))
    weights = [*half[:0:-1], *half]
    free, total = _PRECISION - len(weights), sum(weights)
    shares = [1 + weight * free // total for weight in weights]
    shares[reach] += _PRECISION - sum(shares)
    return shares


@lru_cache(maxsize=1024)
def _model(table: bytes) -> Any:
    # constriction adds one to each share and rescales the rest to fit. These fit already, so its
    # floating point multiplies whole numbers by exactly one.
    shares = np.array(frequencies(table), np.float64) - 1
    return constriction.stream.model.Categorical(shares, perfect=False)


def _best_table(run: Integers) -> bytes:
    counts = np.bincount(np.abs(run))
    bits = (len(counts) - 1).bit_length()
    if not bits:
        return bytes(2)
    k = np.arange(1 << bits)
    powers = np.array(_TAIL_POWERS)[:, None]
    typical = (np.dot(counts, k[: len(counts)]) / len(run)) ** 2 * 1.5 + 0.1
    widths = np.rint(6 * (np.log2(typical * (2 * powers - 1)) + 10)).astype(int)
    widths = (widths + np.arange(-14, 4)).clip(0, 255)
    spreads = (1 + widths % 6 / 6) * np.exp2(widths // 6 - 10)
    curves = np.exp(-powers[..., None] * np.log1p(k**2 / spreads[..., None]))
    odds = curves[..., : len(counts)] / (2 * curves.sum(-1, keepdims=True) - 1)
    costs = -(np.log(odds + 1 / _PRECISION) * counts).sum(-1)
    tail, choice = np.unravel_index(costs.argmin(), costs.shape)
    return bytes([widths[tail, choice], tail << 4 | bits])
