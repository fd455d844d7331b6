"""How often each level is expected: Student's t curves, part of the `.wbk` format.

A table is two bytes: its width; then its tail (high four bits) and its reach in bits. It is worked
out in whole numbers, so it is the same on every machine.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from workbench.coding.compiled import compiled
from workbench.coding.trellis import Floats, Integers

PRECISION = 24  # bits

TAIL_POWERS = (1, 2, 3, 4, 6, 10, 20, 48)
_MOST_REACH = 14  # bits
# To choose a table, levels are counted by magnitude: small ones singly, and large ones in bins.
_EDGES = np.unique([*range(32), *np.exp2(np.arange(40, 121) / 8).round().astype(int)])
BIN_OF = (np.searchsorted(_EDGES, np.arange(2**15), "right") - 1).astype(np.uint8)


@compiled
def spread(width: int) -> int:
    """Return 2¹⁶·w, where w is 2^(width/6 - 10), interpolated between powers of two."""
    return (6 + width % 6) * (1 << width // 6 + 6) // 6


@compiled
def shares(named: Integers) -> tuple[Integers, Integers]:
    """Return each table's shares of 2²⁴, even levels then odd, end to end; and their lengths.

    They go from the lowest to the highest, and are proportional to (w + level²)^-power.
    """
    lengths = np.empty(2 * len(named), np.int64)
    for part in range(len(lengths)):
        lengths[part] = (2 << min(named[part // 2, 1] & 15, _MOST_REACH)) - 1 + part % 2
    found, start = np.empty(lengths.sum(), np.int64), 0
    for part in range(len(lengths)):
        weights, odd = found[start : start + lengths[part]], part % 2
        base, power = spread(named[part // 2, 0]), TAIL_POWERS[named[part // 2, 1] >> 4]
        shift = max(named[part // 2, 0] // 6 - 24, 0)  # keeps the numbers within 64 bits
        peak = (base + (odd << 16)) >> shift << 30
        for k in range(len(weights) // 2, len(weights)):
            level = 2 * k + 1 - len(weights)
            ratio, weight = peak // ((base + (level * level << 16)) >> shift), 1 << 30
            for _ in range(power):
                weight = weight * ratio >> 30
            weights[k] = weights[len(weights) - 1 - k] = weight
        normalize(weights)
        start += len(weights)
    return found, lengths


@compiled
def normalize(weights: Integers) -> Integers:
    """Scale to a sum of 2²⁴, in place. Each gets at least one, and the middle gets the rest."""
    total = weights.sum()
    for k in range(len(weights)):
        weights[k] = 1 + weights[k] * (2**PRECISION - len(weights)) // total
    weights[len(weights) // 2] += 2**PRECISION - weights.sum()
    return weights


def best(counts: Integers) -> NDArray[np.uint8]:
    """Choose a table for each row of counts by `BIN_OF`, pairing even and odd levels."""
    found = np.zeros((len(counts), 2), np.uint8)
    largest = _EDGES[counts.shape[1] - (counts[:, ::-1] > 0).argmax(1)] - 1
    reaches = np.frexp(largest >> 1)[1]
    for bits in np.unique(reaches).tolist():
        costs, these = _costs(bits), reaches == bits
        tail, width = np.divmod(
            (counts[these, : len(costs)].astype(np.float32) @ costs).argmin(1), 256
        )
        found[these] = np.stack([width, tail << 4 | bits], 1)
    return found


@cache
def _costs(bits: int) -> Floats:
    """Return the nats that a level of each bin takes, in each table of this reach."""
    edges = _EDGES[: BIN_OF[2 ** (bits + 1) - 1] + 2]
    middles, widths = (edges[:-1] + edges[1:] - 1)[:, None] / 2, np.arange(256)
    spreads = np.tile((1 + widths % 6 / 6) * np.exp2(widths // 6 - 10), len(TAIL_POWERS))
    curves = (1 + middles**2 / spreads) ** -np.repeat(TAIL_POWERS, 256)
    # How many levels of each parity a bin holds, of either sign.
    members = np.stack([np.diff((edges + 1 - odd) // 2) for odd in (0, 1)]) * 2.0
    members[0, 0] = 1
    totals = (members @ curves)[edges[:-1] & 1]
    return np.asarray(-np.log(curves / totals + 2.0**-PRECISION), np.float32)
