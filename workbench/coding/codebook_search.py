"""The inner loop of the IQ2 and IQ3 encoders, which store a few weights as one entry of a codebook.

An entry holds magnitudes, and the signs are stored beside it. Every entry is scored under the
group's own part of H, and the best one's error is passed on to the weights after it.
"""

from functools import cache

import numpy as np

from workbench.coding.compiled import compiled
from workbench.coding.ggml import Format
from workbench.coding.trellis import Floats, Integers

SIGNS = 8  # weights whose signs share a byte, or with even parity seven bits
_ENTRY = 1023  # the low bits of a cost hold its entry's number, so one minimum finds both
_PAGE = 512  # entries that fit in the processor's nearest cache


def nearest_entries(wanted: Floats, lower: Floats, format: Format) -> tuple[Integers, Floats]:
    """Find entries, and their signed levels, that make lower·(wanted − levels) small.

    `wanted` is [a group's columns, rows], and `lower` is triangular.
    """
    width, rows = len(format.codebook), wanted.shape[1]
    entries, errors = np.empty((len(wanted) // width, rows), np.int32), np.empty_like(wanted)
    levels, strengths = np.empty_like(wanted), lower.diagonal()[:, None] ** 2
    (left, right, patterns), (pages, products) = _pairs(width), _paged(format)
    for first in range(0, len(wanted), width):
        own, eight = slice(first, first + width), slice(first, first + SIGNS)
        target, metric = wanted[own], lower[own, own].T @ lower[own, own]
        if first:
            target = target + np.linalg.solve(lower[own, own], lower[own, :first]) @ errors[:first]
        if not format.even_signs:
            levels[own] = np.copysign(np.float32(1), target)
        elif first % SIGNS == 0:
            both = np.vstack([target, wanted[first + width : first + SIGNS]])
            levels[eight] = _even_signs(both, strengths[eight])
        signs, pull = levels[own], metric @ target
        lengths = (patterns * metric[left, right]) @ products
        found = _nearest(pages, lengths, signs, pull, target, tuple(range(width)))
        entries[first // width] = found
        signs *= format.codebook.take(found, 1)
        errors[own] = wanted[own] - signs
    return entries, levels


@compiled
def likeliest(scales: Floats, wanted: Floats, strengths: Floats, magnitudes: Floats) -> Floats:
    """Return, of each row of `scales`, the best for each group if its weights were rounded alone.

    That is far quicker than a search, and foretells it where a few inputs are the strongest.
    """
    (low, middle, high), rows = magnitudes, wanted.shape[1]
    chosen, least = np.empty((len(scales), rows), "f4"), np.full((len(scales), rows), np.inf)
    for trial, option in np.ndindex(scales.shape):
        costs, scale = np.zeros(rows, "f4"), scales[trial, option]
        for k, strength in enumerate(strengths):
            for r in range(rows):
                x = abs(wanted[k, r])
                error = min(abs(x - scale * low), abs(x - scale * middle), abs(x - scale * high))
                costs[r] += (strength * error) ** 2
        for r in range(rows):
            is_better = option == 0 or costs[r] < least[trial, r]
            chosen[trial, r] = scale if is_better else chosen[trial, r]
            least[trial, r] = min(costs[r], least[trial, r])
    return chosen


@cache
def _pairs(width: int) -> tuple[Integers, Integers, Floats]:
    """Return the pairs of an entry's weights, and each pair's factor in eᵀMe for each set of signs.

    The sets are those whose last sign is plus, since their negatives give the same.
    """
    left, right = np.triu_indices(width)
    signs = 1 - 2 * (np.arange(2 ** (width - 1))[:, None] >> np.arange(width) & 1)
    return left, right, (signs[:, left] * signs[:, right] * (1 + (left < right))).astype("f4")


@cache
def _paged(format: Format) -> tuple[Floats, Floats]:
    """Return the codebook as [pages, an entry's weights, entries], and the products of `_pairs`."""
    width, count = format.codebook.shape
    left, right, _ = _pairs(width)
    pages = np.stack(np.hsplit(format.codebook, count // _PAGE or 1))
    return pages, np.ascontiguousarray(pages[:, left] * pages[:, right])


@compiled
def _even_signs(values: Floats, strengths: Floats) -> Floats:
    """Return each column's signs. If an odd number are minus, the one that costs least flips."""
    signs = np.empty_like(values)
    for r in range(values.shape[1]):
        product, cheapest, least = 1.0, 0, np.float32(3e38)
        for k in range(SIGNS):
            signs[k, r] = -1 if values[k, r] < 0 else 1
            product *= signs[k, r]
            cost = strengths[k, 0] * abs(values[k, r])
            cheapest, least = k if cost < least else cheapest, min(cost, least)
        signs[cheapest, r] *= product
    return signs


@compiled
def _nearest(
    pages: Floats, lengths: Floats, signs: Floats, pull: Floats, target: Floats, ks: tuple[int, ...]
) -> Integers:
    """Return each target's nearest entry, given M·target, and the entries' `lengths` under M.

    `ks` has an item for each weight of an entry: numba compiles a tuple's length in.
    """
    width, count, found = len(ks), pages.shape[2], np.full(pull.shape[1], 2**31 - 1, np.int32)
    p = np.zeros(SIGNS, np.float32)
    for page in range(len(pages)):
        book = pages[page].copy()  # numba's own arrays are aligned, and faster
        for r in range(len(found)):
            pattern, length, best = 0, np.float32(0), np.int32(2**31 - 1)
            for k in range(width):
                pattern |= (signs[k, r] != signs[width - 1, r]) << k
                length += pull[k, r] * target[k, r]
                p[k] = np.float32(-2) * pull[k, r] * signs[k, r]
            for n in range(count):  # spelt out, so that this is the loop that becomes vector code
                cost = length + lengths[page, pattern, n] + p[0] * book[0, n]
                cost = cost + p[1] * book[1, n] + p[2] * book[2, n] + p[3] * book[3, n]
                if width == SIGNS:
                    cost = cost + p[4] * book[4, n] + p[5] * book[5, n]
                    cost = cost + p[6] * book[6, n] + p[7] * book[7, n]
                best = np.int32(min(best, np.int32(np.float32(cost).view(np.int32) & ~_ENTRY | n)))
            found[r] = min(found[r], best + page * count)
    return found & np.int32(_ENTRY)
