"""One option for each item, at the least total cost within a size."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")
Option = TypeVar("Option")

_STEPS = 2**16


def cheapest(
    options: Mapping[Item, Mapping[Option, tuple[int, float]]], budget: int
) -> dict[Item, Option]:
    """Each option is (bytes, cost). The `budget` must hold the smallest of every item.

    A common price per byte would leave a gap wherever one large item's next option does not fit.
    This tries every sum instead, on sizes rounded up to a 65,536th of what there is to spend.

    >>> cheapest({"a": {1: (1, 9.0), 5: (5, 1.0)}, "b": {1: (1, 9.0), 2: (2, 6.0)}}, 6)
    {'a': 5, 'b': 1}
    """
    least = {item: min(size for size, _ in own.values()) for item, own in options.items()}
    spare = budget - sum(least.values())
    unit = spare // _STEPS + 1
    room = spare // unit
    best, history = np.zeros(room + 1), []  # the least cost so far within each number of steps
    for item, own in options.items():
        steps = [-((least[item] - size) // unit) for size, _ in own.values()]
        totals = np.full((len(own), room + 1), np.inf)
        for total, step, (_, cost) in zip(totals, steps, own.values(), strict=True):
            total[step:] = best[: max(room + 1 - step, 0)] + cost
        best = totals.min(0)
        history.append((item, steps, totals.argmin(0).astype(np.uint8)))
    chosen: dict[Item, Option] = {}
    for item, steps, picks in reversed(history):
        chosen[item] = list(options[item])[picks[room]]
        room -= steps[picks[room]]
    chosen = {item: chosen[item] for item in options}
    while True:  # spend what the rounding of sizes left over
        now = {item: options[item][option] for item, option in chosen.items()}
        spare = budget - sum(size for size, _ in now.values())
        moves = [
            (now[item][1] - cost, item, option)
            for item, own in options.items()
            for option, (size, cost) in own.items()
            if size - now[item][0] <= spare and cost < now[item][1]
        ]
        if not moves:
            return chosen
        _, item, chosen[item] = max(moves, key=lambda move: move[0])
