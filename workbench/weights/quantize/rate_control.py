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
_FIRST_WAVE, _LEFT_AFTER = 12, (0.4, 0.15, 0.04, 0)  # one in so many; shares of all bytes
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

    # Each wave shows how far off the estimates are, and the later ones make up for it.
    fixed, shift = size(coded), shift_for(names, aim - size(coded), 256)
    first, *later = _waves({name: rounders[name].estimate(bounded(name, shift)) for name in names})

    def error() -> float:
        return max(size(coded) - fixed, 1) / max(estimate(list(coded), 0), 1)

    def next_shift() -> float:
        left = [name for name in names if name not in coded]
        return shift_for(left, (aim - size(coded)) / error(), 256)

    recode(first, shift)
    for _ in range(_MOST_ROUNDS // 4):
        # A poor estimate may have put the first wave far from where the others belong.
        if not later or abs(next_shift() - shift) < _NUDGE / 2:
            break
        wanted = (aim - fixed) / error()
        coarseness.update(dict.fromkeys(first, 0.0))
        recode(first, shift := shift_for(names, wanted, 256))
    for wave in later:
        recode(wave, min(max(next_shift(), shift - _NUDGE / 2), shift + _NUDGE / 2))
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


def _waves(sizes: Mapping[str, float]) -> list[list[str]]:
    """A spread of the smaller matrices first, then ever smaller shares, the largest leading."""
    ranked, total = sorted(sizes, key=lambda name: -sizes[name]), sum(sizes.values())
    waves, left = [ranked[_FIRST_WAVE - 1 :: _FIRST_WAVE], *([] for _ in _LEFT_AFTER)], total
    left -= sum(sizes[name] for name in waves[0])
    for name in (name for n, name in enumerate(ranked, 1) if n % _FIRST_WAVE):
        waves[1 + sum(left < share * total for share in _LEFT_AFTER[:-1])].append(name)
        left -= sizes[name]
    return [wave for wave in waves if wave]
