"""Finding the coarseness at which coded matrices fill a budget."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from workbench.core.errors import InputError
from workbench.weights.quantize.steps import Rounder

Coded = TypeVar("Coded")

_TOLERANCE = 0.002
_MOST_ROUNDS = 40
# Moving a few matrices this many bits costs next to nothing, and spares coding all of them again.
_NUDGE = 0.15
_FINEST, _COARSEST = -13.0, 12.0  # octaves from a step the size of a typical weight


def fit(
    rounders: Mapping[str, Rounder],
    code: Callable[[Mapping[str, float]], Iterable[Coded]],
    budget: int,
    size: Callable[[Mapping[str, Coded]], int],
) -> dict[str, Coded]:
    """Coded matrices whose `size` is at most `budget`, and within 0.2 % if that can be.

    `code` takes a coarseness for some matrices. The size of none is what else the budget must hold.
    """
    names, aim = list(rounders), budget * (1 - _TOLERANCE / 2)
    coded: dict[str, Coded] = {}
    coarseness = dict.fromkeys(names, 0.0)

    def bounded(name: str, shift: float) -> float:
        typical = rounders[name].typical
        return min(max(coarseness[name] + shift, typical + _FINEST), typical + _COARSEST)

    def recode(chosen: Sequence[str], shift: float) -> None:
        coarseness.update({name: bounded(name, shift) for name in chosen})
        coded.update(zip(chosen, code({name: coarseness[name] for name in chosen}), strict=True))

    def estimate(chosen: Sequence[str], shift: float) -> float:
        return sum(rounders[name].estimate(bounded(name, shift)) for name in chosen)

    def shift_for(chosen: Sequence[str], wanted: float, reach: float) -> float:
        low, high = -reach, reach
        for _ in range(round(math.log2(reach)) + 14):
            middle = (low + high) / 2
            low, high = (middle, high) if estimate(chosen, middle) > wanted else (low, middle)
        return high

    recode(names, shift_for(names, aim - size(coded), 256))
    best: tuple[int, dict[str, Coded]] = (-1, {})
    for _ in range(_MOST_ROUNDS):
        total = size(coded)
        if best[0] < total <= budget:
            best = total, dict(coded)
        gap = aim - total
        direction = -math.copysign(1, gap)
        movable = [name for name in names if bounded(name, direction) != coarseness[name]]
        if abs(gap) <= budget * _TOLERANCE / 2 or not movable:
            break
        # Those that lag furthest behind go first, so that all stay near one coarseness.
        movable.sort(key=lambda name: direction * coarseness[name])
        chosen, room = [], 0.0
        for name in movable:
            chosen.append(name)
            room += abs(estimate([name], direction * _NUDGE) - estimate([name], 0))
            if room >= abs(gap):
                break
        recode(chosen, shift_for(chosen, estimate(chosen, 0) + gap, 4))
    if best[0] < 0:
        raise InputError(f"{budget:,} bytes is too small: the least is about {total:,}")
    return best[1]
