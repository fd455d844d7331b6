"""Which of some models is better on one text, in a sentence, from their paired scores."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from workbench.core.errors import InputError
from workbench.core.hub import public_name
from workbench.models.scorer import standard_error

NO_KL = 1e-6  # nats; float32 alone gives less


def t_quantile(freedom: int) -> float:
    """Return the half-width of Student's 95 % interval in standard errors, to within 0.5 %.

    >>> [round(t_quantile(n), 2) for n in (3, 10, 1000)]
    [3.18, 2.23, 1.96]
    """
    exact = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
    return exact.get(freedom) or 1.96 + 2.37 / freedom + 3.4 / freedom**2


def ratio(first: pd.DataFrame, second: pd.DataFrame) -> tuple[float, float, float]:
    """Return the second's KL over the first's, and its 95 % interval; with no KL, of perplexity.

    Both are `per_token` tables of the same tokens. A hard window multiplies both models' KL, so
    the paired differences are of each one's KL over its own mean: the delta method for a log ratio.
    """
    if "kl" in first and "kl" in second:
        ours, theirs = (table["kl"] + NO_KL / 1000 for table in (first, second))
        gaps, centre = theirs / theirs.mean() - ours / ours.mean(), theirs.mean() / ours.mean()
        centre = math.log(centre)
    else:
        centre = (gaps := second["loss"] - first["loss"]).mean()
    windows = first["window"].nunique()
    draws = windows if windows > 1 else len(first)
    reach = t_quantile(draws - 1) * standard_error(gaps, first["window"]) if draws > 1 else math.inf
    middle, low, high = (math.exp(min(x, 700)) for x in (centre, centre - reach, centre + reach))
    return middle, low, high


def leaders(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    """Return the best model's name, and then those that cannot be told from it."""
    best, *others = _ranked(tables)
    exact = [name for name in others if _score(tables) == "kl" and _mean(tables, name) < NO_KL]
    return [best, *(n for n in others if n in exact or ratio(tables[best], tables[n])[1] <= 1)]


def verdict(text: str, tables: Mapping[str, pd.DataFrame]) -> str:
    """Say which model is better on a text, or that it is too close to call.

    `tables` holds two or more models' `per_token` tables, by name. KL decides if all have it.
    """
    (best, second, *_), tied = _ranked(tables), leaders(tables)
    by_kl, second = _score(tables) == "kl", tied[1] if tied[1:] else second
    ours, theirs = (_mean(tables, name) for name in (best, second))
    if tied[1:]:
        outcome = f"it is too close to call between {', '.join(tied[:-1])} and {tied[-1]}"
    else:
        outcome = f"{best} is {'the best' if len(tables) > 2 else 'better'}"
    if by_kl and ours < NO_KL:
        other = "so does" if theirs < NO_KL else f"the KL is {theirs:.3g} nats for"
        return f"On {text}, {outcome}: {best} predicts as the reference does, and {other} {second}."
    values = ratio(tables[best], tables[second])
    # Enough places to see on which side of 1 the interval ends.
    places = next((n for n in range(2, 6) if all(round(x, n) != 1 for x in values[:2])), 2)
    middle, low, high = (f"{x:.{places}f}" if x < 10 else f"{x:.3g}" for x in values)
    scores = f"{theirs:.3g} against {ours:.3g} nats"
    if not by_kl:
        scores = " against ".join(f"{math.exp(min(x, 700)):.4g}" for x in (theirs, ours))
    return (
        f"On {text}, {outcome}: {second} has {middle} times {'its' if not tied[1:] else 'the'} "
        f"{'KL' if by_kl else 'perplexity'}{f' of {best}' * bool(tied[1:])} "
        f"({scores}; 95 % interval {low} to {high} times)."
    )


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return each model's name without its path, numbered where two would be the same.

    >>> distinct_names(["/a/model.gguf", "/b/model.gguf", "/b/small.wbk"])
    ['model.gguf (1)', 'model.gguf (2)', 'small.wbk']
    """
    short = [public_name(name) for name in names]
    return [name + f" ({n})" * (short.count(name) > 1) for n, name in enumerate(short, 1)]


def _score(tables: Mapping[str, pd.DataFrame]) -> str:
    if len({"kl" in table for table in tables.values()}) > 1:
        raise InputError(f"{' and '.join(tables)}: only some were scored against a reference")
    return "kl" if "kl" in next(iter(tables.values())) else "loss"


def _mean(tables: Mapping[str, pd.DataFrame], name: str) -> float:
    return float(tables[name][_score(tables)].mean())


def _ranked(tables: Mapping[str, pd.DataFrame]) -> list[str]:
    return sorted(tables, key=lambda name: _mean(tables, name))
