"""Trellis-coded rounding: the precision of a fine grid at the bytes of one twice as coarse.

A level counts half steps. Down each column, a machine says whether the next level is even or odd,
so that bit is never stored; the level's second bit picks the next state. The encoder searches for
the best path, and the decoder just follows it. The machine is Ungerboeck's with 32 states; it and
`RUN` are part of the `.wbk` format.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from workbench.coding.compiled import compiled

Floats = NDArray[np.float32]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

STATES, RUN = 32, 1024  # after a run of rows, a path starts again from state 0

_LANES = 32  # columns searched side by side, as vector code


@compiled
def next_state(state: int, level: int) -> int:
    """Return the state that follows a level, which is odd just when the state is.

    >>> next_state(0, 2), next_state(1, -1)
    (4, 22)
    """
    return (state >> 1) ^ (18 * (state & 1)) ^ (2 * (level & 2))


@compiled
def search(targets: Floats, resting: Flags) -> NDArray[np.int16]:
    """Find the [columns, rows] levels nearest to `targets` that the trellis allows (Viterbi).

    It passes over `resting` rows, whose levels are even: a row of zeros then costs nothing.
    """
    columns, rows = targets.shape
    levels = np.empty((columns, rows), np.int16)
    tile, picks = np.zeros((RUN, _LANES), np.float32), np.empty((RUN, _LANES), np.uint32)
    for left in range(0, columns, _LANES):
        lanes = min(_LANES, columns - left)
        for top in range(0, rows, RUN):
            count = min(RUN, rows - top)
            for lane in range(lanes):
                for row in range(count):
                    tile[row, lane] = targets[left + lane, top + row]
            ends = _forward(tile, resting[top : top + count], picks)
            _back(tile, resting[top : top + count], picks, ends)
            for lane in range(lanes):
                for row in range(count):
                    levels[left + lane, top + row] = tile[row, lane]
    return levels


@compiled
def _forward(tile: Floats, resting: Flags, picks: Integers) -> Integers:
    """Return the best last states. Bit s of `picks` gets the second bit of the way into s."""
    totals = np.full((2 * STATES, _LANES), 1e30, np.float32)  # before a row and after it, in turn
    errors, before = np.empty((4, _LANES), np.float32), 0
    totals[0] = 0
    for row in range(len(resting)):
        if resting[row]:
            continue
        for lane in range(_LANES):
            picks[row, lane] = 0
            for low_bits in range(4):
                miss = _nearest(tile[row, lane], np.float32(low_bits)) - tile[row, lane]
                errors[low_bits, lane] = miss * miss
        after = STATES - before
        for state in range(STATES):
            first, second, odd = before + _source(state, 0), before + _source(state, 1), state >> 4
            ways = (first, odd, second, odd + 2)
            _keep_better(totals, errors, ways, after + state, picks, row, np.uint32(1 << state))
        before = after
    ends = np.zeros(_LANES, np.int32)
    for lane in range(_LANES):
        for state in range(STATES):
            if totals[before + state, lane] < totals[before + ends[lane], lane]:
                ends[lane] = state
    return ends


@intrinsic  # type: ignore[untyped-decorator]
def _keep_better(
    _: Any, totals: Any, errors: Any, ways: Any, into: Any, picks: Any, row: Any, bit: Any
) -> Any:
    """Add, compare and select in all lanes at once. Given `ways` (a, b, c, d):

        first, second = totals[a] + errors[b], totals[c] + errors[d]
        totals[into] = min(first, second)
        picks[row] |= bit if second < first else 0

    It is spelt out in vector instructions, since numba's own loop takes several times as long.
    """
    signature = numba.void(totals, errors, ways, into, picks, row, bit)

    def emit(context: Any, code: Any, _: Any, arguments: Any) -> None:
        def place(array: int, index: Any) -> Any:
            data = context.make_array(signature.args[array])(context, code, arguments[array]).data
            lanes = ir.VectorType(data.type.pointee, _LANES)
            return code.gep(code.bitcast(data, lanes.as_pointer()), [index])

        a, b, c, d = (
            code.load(place(n % 2, code.extract_value(arguments[2], n)), align=4) for n in range(4)
        )
        first, second = code.fadd(a, b), code.fadd(c, d)
        is_second = code.fcmp_ordered("<", second, first)
        code.store(code.select(is_second, second, first), place(0, arguments[3]), align=4)
        old = code.load(picked := place(4, arguments[5]), align=4)
        one = code.insert_element(old.type(None), arguments[6], ir.IntType(32)(0))
        marked = code.or_(old, code.shuffle_vector(one, one, old.type(None)))
        code.store(code.select(is_second, marked, old), picked, align=4)

    return signature, emit


@compiled
def _back(tile: Floats, resting: Flags, picks: Integers, states: Integers) -> None:
    """Walk back from the last `states`, and put each target's level in its place."""
    for row in range(len(resting) - 1, -1, -1):
        if resting[row]:
            for lane in range(_LANES):
                tile[row, lane] = 2 * np.rint(tile[row, lane] / 2)
            continue
        for lane in range(_LANES):
            second_bit = picks[row, lane] >> np.uint32(states[lane]) & 1
            states[lane] = _source(states[lane], second_bit)
            low_bits = np.float32(np.int32(2 * second_bit + (states[lane] & 1)))
            tile[row, lane] = _nearest(tile[row, lane], low_bits)


@compiled
def _source(state: int, second_bit: int) -> int:
    """Return the state before this one: the inverse of `next_state`."""
    odd = state >> 4
    return (state ^ 18 * odd ^ 4 * second_bit) << 1 | odd


@compiled
def _nearest(target: float, low_bits: Any) -> Any:
    return low_bits + np.float32(4) * np.rint((target - low_bits) * np.float32(0.25))
