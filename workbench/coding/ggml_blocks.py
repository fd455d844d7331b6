"""A matrix being rounded to one of llama.cpp's block types, a group of columns at a time."""

from functools import cache

import numpy as np
from gguf.quants import IQ4_NL

from workbench.coding.codebook_search import SIGNS, likeliest, nearest_entries
from workbench.coding.ggml import Bytes, Fields, Format, Limits
from workbench.coding.ggml_search import search
from workbench.coding.trellis import Floats, Integers
from workbench.core.errors import InputError

_FLOAT16_WHOLE = (-2048, 2048)  # times a power of two, each of these is a float16
_LEAST_FLOAT16, _LARGEST_WEIGHT = 2.0**-24, 2.0**15
_HEADROOM = 1.1  # feedback makes weights larger than they were
_CURVE_CODES = np.searchsorted(IQ4_NL.kvalues, np.arange(-127, 114)).astype(np.uint8)
_GOLDEN = 0.618034  # its multiples spread evenly
# The scales that a codebook is tried at, over the plain one. Three times as many gain 1 to 2 %.
_STRETCHES = np.array([[0.85], [0.97], [1.1], [1.25]], np.float32)
# IQ2_S's codebook is the largest, so it is tried at only one of each row, for up to 2 % more error.
_IQ2_S_STRETCHES = np.geomspace(0.82, 1.25, 8, dtype=np.float32).reshape(2, 4)


def blocks_of(format: Format, columns: Floats) -> "Blocks | CodebookBlocks":
    """Start to quantize a matrix, given as [inputs, outputs]."""
    if max(columns.max(), -columns.min()) > _LARGEST_WEIGHT:
        raise InputError(f"has weights too large for the float16 scales of {format.name}")
    return CodebookBlocks(format, columns) if format.step else Blocks(format, columns)


class Blocks:
    """A matrix being quantized, in any order of groups. `columns` is it as [inputs, outputs]."""

    def __init__(self, format: Format, columns: Floats) -> None:
        self.format = format
        groups, rows = len(columns) // format.group, columns.shape[1]
        self._levels = np.zeros(columns.shape, np.int8)
        # Of each group's scale, and of its offset: a whole number, and what that multiplies.
        self._codes = np.zeros((2, groups, rows), np.float32)
        self._units = np.ones((2, groups, rows), np.float32)
        spans = [span or _FLOAT16_WHOLE for span in (format.scales, format.offsets)]
        self._limits = np.array([*spans, format.levels], np.float32)
        if format.scales:
            scale, centre = _plain_fit(format, columns.reshape(groups, format.group, rows))
            self._units[0] = _shared_unit(format, np.abs(scale), format.scales)
            if format.offsets and format.has_offset:
                depth = scale * np.float32(format.levels[1] / 2) - centre
                self._units[1] = _shared_unit(format, depth, format.offsets)

    def round(self, columns: Integers, wanted: Floats, lower: Floats) -> Floats:
        """Fix one group's `columns`, in that order, so that lower·(wanted − values) is small."""
        format, group = self.format, columns[0] // self.format.group
        start, units = np.array(_plain_fit(format, wanted)), self._units[:, group]
        if not format.scales:
            units[0] = _own_unit(np.abs(start[0]))
            if format.has_offset:
                units[1] = _own_unit(np.abs(start[1]) + start[0] * format.levels[1] / 2)
        wanted, lower, units = map(np.ascontiguousarray, (wanted, lower, units))
        trials = _trials(format)
        levels, codes = search(wanted, lower, start, units, self._limits, format.curved, trials)
        self._levels[columns], self._codes[:, group] = levels, codes
        values: Floats = levels * (codes[0] * units[0]) + codes[1] * units[1]
        return values

    def pack(self) -> Bytes:
        """Return the blocks as [outputs, bytes of a row]."""
        format, rows = self.format, len(self._levels.T)
        groups = format.block // format.group
        floats = self._units[:, ::groups] if format.scales else self._units * self._codes
        d, m = (part.T.astype("<f2", "C").reshape(-1, 1).view(np.uint8) for part in floats)
        scales, offsets = (
            (codes.T - least).astype(np.int32).astype(np.uint8).reshape(-1, groups)
            for codes, least in zip(self._codes, self._limits[:2, 0], strict=True)
        )
        q = np.ascontiguousarray(self._levels.T).view(np.uint8) + np.uint8(-format.levels[0])
        q = (_CURVE_CODES[q] if format.curved else q).reshape(-1, format.block)
        return np.hstack(format.layout(Fields(d, scales, q, m, offsets))).reshape(rows, -1)


class CodebookBlocks:
    """As `Blocks`, for a type with a codebook."""

    def __init__(self, format: Format, columns: Floats) -> None:
        self.format, (inputs, rows) = format, columns.shape
        self._entries = np.zeros((inputs // len(format.codebook), rows), np.uint16)
        self._minus = np.zeros(columns.shape, np.bool_)
        self._codes = np.zeros((inputs // format.group, rows), np.uint8)
        self._magnitudes, self._mean_power = np.unique(format.codebook), np.mean(format.codebook**8)
        groups = columns.reshape(-1, format.group, rows)
        plain = self._plain_scale(groups, np.ones(format.group, np.float32))
        # No level is zero, so only a block's own scale can give zeros.
        is_used = plain.reshape(-1, format.block // format.group, rows).any(1)
        self._units = _shared_unit(format, _HEADROOM * plain, (1, 31))
        self._units *= is_used.repeat(format.block // format.group, 0)

    def round(self, columns: Integers, wanted: Floats, lower: Floats) -> Floats:
        """Fix one group's `columns` so that lower·(wanted − values) is small."""
        format, stored = self.format, columns.argsort()
        group, rows = columns[0] // format.group, np.arange(wanted.shape[1])
        # An entry's weights are neighbours, so the group is rounded in its stored order.
        lower = np.flip(np.linalg.qr(lower[:, stored[::-1]] / lower.max(), "r")).copy()
        wanted = wanted[stored] / self._units[group].clip(_LEAST_FLOAT16)
        strengths = np.linalg.norm(lower, axis=0)
        plain = self._plain_scale(wanted, strengths).clip(1, 31 / _STRETCHES.max())
        stretches = _STRETCHES
        if format.name == "IQ2_S":
            stretches = likeliest(_IQ2_S_STRETCHES, wanted / plain, strengths, self._magnitudes)
        trials = (wanted[:, None] / (stretches * plain)).reshape(format.group, -1)
        entries, levels = nearest_entries(trials, lower, format)
        # Each trial's levels get the storable scale that suits them best, and the best trial wins.
        moved = (lower @ levels).reshape(format.group, -1, len(rows))
        along, length = (moved * (lower @ wanted)[:, None]).sum(0), np.square(moved).sum(0)
        scales = 2 * np.floor(along / length / 2).clip(0, 15) + 1
        best = (scales * (scales * length - 2 * along)).argmin(0) * len(rows) + rows
        entries, levels, scales = entries[:, best], levels[:, best], scales.ravel()[best]
        self._entries[group * len(entries) : (group + 1) * len(entries)] = entries
        self._minus[columns[stored]], self._codes[group] = levels < 0, scales // 2
        values: Floats = levels[stored.argsort()] * (scales * self._units[group])
        return values

    def _plain_scale(self, groups: Floats, weights: Floats) -> Floats:
        """Return the scale that gives the codebook each group's 8-norm, which predicts it best."""
        peak = np.abs(groups).max(-2, keepdims=True).clip(1e-30)
        powers = weights / weights.sum() @ np.square(np.square(np.square(groups / peak)))
        scale: Floats = (powers / self._mean_power) ** 0.125 * peak[..., 0, :]
        return scale

    def pack(self) -> Bytes:
        """Return the blocks as [outputs, bytes of a row]."""
        format, rows = self.format, self._codes.shape[1]
        d = self._units[:: format.block // format.group].T.astype("<f2", "C").reshape(-1, 1)
        signs = np.packbits(self._minus.reshape(-1, SIGNS, rows), 1, "little")[:, 0]
        scales, q, high, signs = (
            part.T.astype(np.uint8, "C").reshape(len(d), -1)
            for part in (self._codes, self._entries, self._entries >> 8, signs)
        )
        fields = Fields(d.view(np.uint8), scales, q, high=high, signs=signs)
        return np.hstack(format.layout(fields)).reshape(rows, -1)


def _plain_fit(format: Format, groups: Floats) -> tuple[Floats, Floats]:
    """Return the scale and centre at which the levels just reach each group's extremes."""
    low, high = groups.min(-2), groups.max(-2)
    if not format.has_offset:
        return np.where(high > -low, high, low) / format.levels[0], 0 * low
    if format.offsets:  # these are never positive
        low = np.minimum(low, 0)
    return (high - low) / format.levels[1], (high + low) / 2


def _shared_unit(format: Format, sizes: Floats, span: Limits) -> Floats:
    """Return each group's block scale: a float16 whose multiples reach the largest of `sizes`."""
    groups = format.block // format.group
    least = _HEADROOM * sizes.reshape(-1, groups, sizes.shape[1]).max(1) / max(-span[0], span[1])
    unit: Floats = (least.clip(0) + _LEAST_FLOAT16).astype(np.float16).astype(np.float32)
    return unit.repeat(groups, 0)


def _own_unit(sizes: Floats) -> Floats:
    """Return the spacing of float16 numbers a little larger than `sizes`."""
    unit: Floats = np.ldexp(np.float32(1), (np.frexp(1.3 * sizes)[1] - 11).clip(-24, 4))
    return unit


@cache
def _trials(format: Format) -> Floats:
    """List the scales to try: a spread around the plain one, then small moves from the best.

    The ranges hold nearly all winners on real weights; three times the trials gain 1 to 3 %.
    """
    steps = 16 if format.curved else format.levels[1] - format.levels[0] + 1
    count, most = (32, 1.05) if format.has_offset else (20, 1 + 0.8 / steps**0.5)
    stretches = np.linspace(steps / (steps + 2), most, count)
    if not format.has_offset:  # the mirror image of the levels
        stretches[1::3] *= -(1 - format.levels[0] / format.levels[1]) / 2
    spread = [(stretch, n * _GOLDEN % 1 - 0.5, False) for n, stretch in enumerate(stretches)]
    moves = [(1 + move / steps, 0.0, True) for move in (0.3, -0.3, 0.15, -0.15)]
    if format.has_offset:
        moves[2:2] = [(1.0, move, True) for move in (0.07, -0.07)]
    return np.array([(1.0, 0.0, False), *spread, *moves], np.float32)
