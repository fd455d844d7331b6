"""What reading a matrix of `.wbk` version 1 needs beside version 2's code. Nothing writes it."""

from functools import lru_cache

import numpy as np

from workbench.coding import ans, tables
from workbench.coding.compiled import compiled
from workbench.coding.trellis import Integers


@lru_cache(maxsize=1024)
def model(table: bytes) -> ans.EntropyModel:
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
def half_steps(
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
