"""Many codecs on one or more matrices, as a tidy table."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from workbench.checkpoints.names import match
from workbench.checkpoints.tensors import check_finite
from workbench.core.arguments import checked
from workbench.core.cache import DiskCache
from workbench.core.digest import digest
from workbench.core.errors import check_count
from workbench.core.files import StrPath, as_path
from workbench.core.jobs import run_jobs
from workbench.core.progress import progress
from workbench.weights.codecs.codec import Codec, measure, run_codec
from workbench.weights.codecs.low_rank import LowRank
from workbench.weights.lab.coded import CODEC_CODE
from workbench.weights.lab.recipe import Recipe, Treatment, as_treatments, weights_only
from workbench.weights.matrix import Matrix, check_matrix

Row = dict[str, Any]


def sweep(
    matrices: Matrix | Iterable[Matrix],
    codecs: Treatment | Iterable[Treatment],
    *,
    executor: Executor | None = None,
    journal: StrPath | None = None,
) -> pd.DataFrame:
    """Return one row per matrix and codec: bytes written, and the errors after decoding them.

    A `Recipe` gives a row for each of the matrices that it changes, with its label as `recipe`.
    A `journal` is a folder that keeps each finished row, such as a study's, so that no row is made
    twice. An `executor` gets one job per matrix, or with a journal one per row.
    """
    listed = as_treatments(codecs)
    for treatment in listed:
        weights_only(treatment, "a sweep covers the weights")
    each = matrices if isinstance(matrices, Iterable) else [matrices]
    if any(isinstance(treatment, Recipe) for treatment in listed):
        each, chosen = _resolved(each, listed)
    else:
        chosen = [{}] * len(listed)
    rows: dict[int, Row] = {}
    keys: dict[int, str] = {}
    cache = None if journal is None else DiskCache(as_path(journal), sys.maxsize)

    def jobs() -> Iterator[tuple[Matrix, dict[int, Codec]]]:
        for number, matrix in enumerate(each):
            check_matrix(matrix)
            own = (
                found.get(matrix.name) if isinstance(treatment, Recipe) else treatment
                for treatment, found in zip(listed, chosen, strict=True)
            )
            numbered = {n: c for n, c in enumerate(own, number * len(listed)) if c is not None}
            if cache is None:
                yield matrix, numbered
                continue
            about = digest(
                matrix.name, matrix.nbytes, matrix.weight, matrix.inputs, matrix.held_out
            )
            for place, codec in numbered.items():
                keys[place] = f"costs/{digest(about, codec, CODEC_CODE)}"
                if (stored := cache.read(keys[place])) is None:
                    yield matrix, {place: codec}
                else:
                    rows[place] = json.loads(stored)

    def keep(fresh: dict[int, Row]) -> None:
        rows.update(fresh)
        for place, row in fresh.items():
            if cache:
                cache.write(keys[place], json.dumps(row, default=float).encode())

    total = len(each) * (len(listed) if journal else 1) if isinstance(each, list) else None
    for result in run_jobs(_rows, jobs(), total, "sweeping", executor, salvage=keep):
        keep(result)
    table = pd.DataFrame([rows[place] for place in sorted(rows)])
    recipes = [t.label if isinstance(t, Recipe) else "" for t in listed]
    if any(recipes):
        table["recipe"] = [recipes[place % len(listed)] for place in sorted(rows)]
    return table


def _resolved(
    matrices: Iterable[Matrix], treatments: Sequence[Codec | Recipe]
) -> tuple[Iterable[Matrix], list[dict[str, Codec | None]]]:
    """Return the matrices again, and each recipe's codecs. A line may match any of the model's."""
    rest = iter(matrices)
    seen = list(islice(rest, 1))
    if isinstance(matrices, list) or not (seen and seen[0].beside):
        seen += rest
    names = {matrix.name: matrix.name for matrix in seen}
    for beside in {id(matrix.beside): matrix.beside for matrix in seen}.values():
        names |= beside

    def matches(pattern: str) -> list[str]:
        found = [pattern] if pattern in names else match(list(names), pattern, "the sweep")
        return [names[name] for name in found]

    chosen = [t.resolve(matches) if isinstance(t, Recipe) else {} for t in treatments]
    return matrices if isinstance(matrices, list) else chain(seen, rest), chosen


def _rows(matrix: Matrix, codecs: dict[int, Codec]) -> dict[int, Row]:
    return {
        place: run_codec(matrix, codec).row() | {"floor": codec.floor(matrix)}
        for place, codec in progress(codecs.items(), matrix.name)
    }


@checked
def rank_sweep(
    matrix: Matrix,
    ranks: Iterable[int] | None = None,
    *,
    bits: int = 16,
    whiten: bool = False,
    group: int | str = 32,
) -> pd.DataFrame:
    """Sweep `LowRank` codecs of rising rank, 32 by default, for about the cost of one.

    Components are rounded apart from each other, so a lower rank is a slice of a higher one.
    """
    full = min(matrix.shape)
    asked = np.linspace(1, full, 32).round().astype(int).tolist() if ranks is None else list(ranks)
    for rank in asked or [None]:
        check_count("rank", rank)
    steps = sorted({min(rank, full) for rank in asked})
    widest = LowRank(steps[-1], bits, whiten=whiten, group=group)
    left, right = widest.decode_factors(widest.encode(matrix), matrix.shape)
    for side in (left, right):
        check_finite(side, f"{matrix.name} as {widest.label}")
    missed, rows = matrix.weight.clone(), []
    for done, rank in progress(pairwise([0, *steps]), "sweeping", len(steps)):
        missed.addmm_(left[done:rank].T, right[done:rank], alpha=-1)
        codec = replace(widest, rank=rank)
        row = measure(matrix, codec, codec.size(matrix.shape), missed)
        rows.append(row | {"floor": codec.floor(matrix)})
    return pd.DataFrame(rows)
