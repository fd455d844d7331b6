"""Reed-Solomon erasure coding over GF(256), as polynomial interpolation.

Read byte c of k packets as the values of one polynomial, of degree below k, at k points. A parity
packet holds its values at a further point. Any k points fix the polynomial, so making parity and
repairing a loss are the same job. Points and field are zfec's, and so are the bytes.
It repairs known gaps only: a damaged packet must be caught by its checksum first.
"""

import numpy as np
from numpy.typing import NDArray

Bodies = NDArray[np.uint8]
Positions = NDArray[np.int64]

MOST_PACKETS = 256
_COLUMNS_AT_ONCE = 512


def _powers_of_two() -> Bodies:
    """Return the 255 powers of 2 in GF(256), whose polynomial is x⁸+x⁴+x³+x²+1."""
    powers = [1]
    for _ in range(254):
        powers.append(powers[-1] << 1 ^ (0x11D if powers[-1] & 0x80 else 0))
    return np.array(powers, np.uint8)


EXP = _powers_of_two()
LOG = np.zeros(256, np.int32)  # zero has no logarithm; its entry stays 0, and so drops out of sums
LOG[EXP] = np.arange(255)
TIMES = EXP[np.add.outer(LOG, LOG) % 255]
TIMES[0] = TIMES[:, 0] = 0
_POINTS = np.insert(EXP, 0, 0)
_LOG_DISTANCE = LOG[_POINTS[:, None] ^ _POINTS]


def interpolate(known: Positions, rows: Bodies, wanted: Positions) -> Bodies:
    """Compute a block's packets at the `wanted` positions from its `rows` at k `known` ones.

    >>> parity = interpolate(np.array([0, 1]), np.array([[7], [9]], np.uint8), np.array([2, 3]))
    >>> interpolate(np.array([2, 3]), parity, np.array([0, 1])).tolist()
    [[7], [9]]
    """
    # Lagrange: row j counts towards point x by the product of (x - xᵢ) / (xⱼ - xᵢ) over i ≠ j.
    to_wanted = _LOG_DISTANCE[wanted][:, known]
    among_known = _LOG_DISTANCE[known].sum(0)[known]
    weights = EXP[(to_wanted.sum(1, keepdims=True) - to_wanted - among_known) % 255]
    starts = range(0, rows.shape[1], _COLUMNS_AT_ONCE)
    return np.hstack([_product(weights, rows[:, at : at + _COLUMNS_AT_ONCE]) for at in starts])


def _product(weights: Bodies, rows: Bodies) -> Bodies:
    """Multiply two matrices in GF(256).

    Looking up each byte's product is slow in numpy. So this lists each row times 0 to 15, and then
    moves whole rows: weight · row = 16 · (high digit · row) + low digit · row.
    """
    multiples = np.zeros((16, *rows.shape), np.uint8)
    for power in (1, 2, 4, 8):
        multiples[power : 2 * power] = multiples[:power] ^ TIMES[power].take(rows)
    listed, row = multiples.reshape(-1, rows.shape[1]), np.arange(len(rows))[:, None]
    high, low = (
        np.bitwise_xor.reduce(listed.take(digits.T * len(rows) + row, axis=0))
        for digits in np.divmod(weights.astype(np.int64), 16)
    )
    product: Bodies = TIMES[16].take(high) ^ low
    return product
