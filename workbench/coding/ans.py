"""Levels to 32-bit words and back, by range ANS, in integers alone. Part of the `.wbk` format.

An entry's table is that of its class, which is its row's number plus its column's. Each table comes
as two: one for even levels and one for odd, since the trellis tells the decoder which to expect.
"""

from typing import NamedTuple

import numpy as np

from workbench.coding.compiled import compiled
from workbench.coding.tables import PRECISION
from workbench.coding.trellis import RUN, Flags, Integers, next_state
from workbench.core.errors import InputError

_GUESS_BITS = 9
_U = np.uint64


class EntropyModel(NamedTuple):
    """The tables of all classes, end to end. Table 2·class + 1 is for odd levels."""

    starts: Integers  # of each level's share of 2²⁴
    zeros: Integers  # for each table, where in `starts` its level 0 or 1 is
    guesses: Integers  # by the top bits of a slot, the least level that may hold it, halved


@compiled
def model(shares: Integers, lengths: Integers) -> EntropyModel:
    starts, zeros = np.zeros(len(shares) + len(lengths), np.uint32), np.empty_like(lengths)
    guesses, first = np.empty((len(lengths), 2**_GUESS_BITS + 1), np.int16), 0
    for table in range(len(lengths)):
        zeros[table], top = first + lengths[table] // 2, 0
        for at in range(first, first + lengths[table]):
            starts[at + 1] = starts[at] + shares[at - table]
            while top << PRECISION - _GUESS_BITS < starts[at + 1]:
                guesses[table, top] = at - zeros[table]
                top += 1
        guesses[table, top] = first + lengths[table] - 1 - zeros[table]
        first += lengths[table] + 1
    return EntropyModel(starts, zeros, guesses)


class Stack:
    """An ANS coder: what is pushed last is popped first.

    If it is `paired`, two states take turns, so that the processor can work on both at once.
    """

    def __init__(self, *, paired: bool, data: bytes | None = None) -> None:
        self._words, self._empty = np.zeros(0, np.uint32), [2**32, 2**32] if paired else [0]
        self._states = np.array(self._empty, _U)
        if data is not None:
            length = 8 * len(self._states)
            self._words = np.frombuffer(data[:-length], "<u4").astype(np.uint32)
            self._states = np.frombuffer(data[-length:].ljust(length, b"\0"), "<u8").astype(_U)

    @property
    def is_empty(self) -> bool:
        return self._states.tolist() == self._empty and not len(self._words)

    def push(self, levels: Integers, rows: Integers, columns: Integers, odds: EntropyModel) -> None:
        words = np.empty(levels.size * PRECISION // 32 + 4, np.uint32)
        count = _push(levels, rows, columns, odds.starts, odds.zeros, words, self._states)
        self._words = np.concatenate([self._words, words[:count]])

    def pop(
        self,
        levels: Integers,
        rows: Integers,
        columns: Integers,
        resting: Flags,
        odds: EntropyModel,
    ) -> Integers:
        """Decode into `levels`."""
        left = _pop(levels, rows, columns, resting, *odds, self._words, self._states)
        if left < 0:
            raise InputError("corrupt: a coded matrix has too few bytes for its shape")
        self._words = self._words[:left]
        return levels

    def __bytes__(self) -> bytes:
        words = np.concatenate([self._words, self._states.astype("<u8").view("<u4")])
        return np.trim_zeros(words, "b").astype("<u4").tobytes()


@compiled
def _push(
    levels: Integers,
    rows: Integers,
    columns: Integers,
    starts: Integers,
    zeros: Integers,
    words: Integers,
    states: Integers,
) -> int:
    """Encode `levels`, and return how many `words` were written."""
    count, state, other = 0, states[0], states[-1]
    for i in range(len(rows) - 1, -1, -1):
        for k in range(len(columns) - 1, -1, -1):
            if len(states) == 2:
                state, other = other, state
            level = levels[i, k]
            at = _U(zeros[_U(2 * (rows[i] + columns[k]) + (level & 1))] + (level >> 1))
            start = _U(starts[at])
            share = _U(starts[at + _U(1)]) - start
            # Written without a branch, which the processor could not foresee.
            is_full = state >> _U(64 - PRECISION) >= share
            words[_U(count)] = state
            count += int(is_full)
            state >>= _U(32) * _U(is_full)
            state += state // share * (_U(2**PRECISION) - share) + start
    states[-1], states[0] = other, state
    return count


@compiled
def _pop(
    levels: Integers,
    rows: Integers,
    columns: Integers,
    resting: Flags,
    starts: Integers,
    zeros: Integers,
    guesses: Integers,
    words: Integers,
    states: Integers,
) -> int:
    """Decode into `levels`, and return how many `words` are left, or -1 if they ran out."""
    state, other = states[0], states[-1]
    count, machines = len(words), np.zeros(len(columns), np.uint8)
    for i in range(len(rows)):
        if i % RUN == 0:
            machines[:] = 0
        moves = int(not resting[i])
        for k in range(len(columns)):
            odd, slot = machines[k] & moves, state & _U(2**PRECISION - 1)
            table, top = _U(2 * (rows[i] + columns[k]) + odd), slot >> _U(PRECISION - _GUESS_BITS)
            zero, half = zeros[table], np.int64(guesses[table, top])
            if starts[_U(zero + half + 1)] <= slot:
                beyond = guesses[table, top + _U(1)] + 1
                while beyond - half > 1:
                    middle = (half + beyond) >> 1
                    is_within = starts[zero + middle] <= slot
                    half, beyond = (middle, beyond) if is_within else (half, middle)
            start = _U(starts[_U(zero + half)])
            share = _U(starts[_U(zero + half + 1)]) - start
            state = (state >> _U(PRECISION)) * share + slot - start
            if count:
                is_low = state < _U(2**32)
                refilled = state << _U(32) | _U(words[_U(count - 1)])
                state, count = refilled if is_low else state, count - int(is_low)
            elif len(states) == 2 and state < _U(2**32):
                return -1
            levels[i, k] = 2 * half + odd
            if len(states) == 2:
                state, other = other, state
        if moves:
            for k in range(len(columns)):
                machines[k] = next_state(machines[k], levels[i, k])
    states[-1], states[0] = other, state
    return count
