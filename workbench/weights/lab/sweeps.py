"""Many codecs on one or more matrices, as a tidy table."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.checkpoints.names import match
from workbench.checkpoints.tensors import check_finite
from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_count
from workbench.core.files import (
    StrPath,
    as_path,
    atomic_file,
    check_output,
    locked,
    read_json_object,
)
from workbench.core.jobs import run_jobs
from workbench.core.progress import progress
from workbench.weights.codecs.codec import Codec, measure, run_codec
from workbench.weights.codecs.low_rank import LowRank
from workbench.weights.lab.recipe import Recipe, Treatment, as_treatments
from workbench.weights.matrix import Matrix, check_matrix

Row = dict[str, Any]


def sweep(
    matrices: Matrix | Iterable[Matrix],
    codecs: Treatment | Iterable[Treatment],
    *,
    executor: Executor | None = None,
    journal: StrPath | None = None,
) -> pd.DataFrame:
    """One row per matrix and codec: bytes written, and the errors after decoding them.

    A `Recipe` gives a row for each of the matrices that it changes, with its label as `recipe`.
    A `journal` is a folder that keeps each finished row, so that an interrupted sweep resumes. It
    knows a codec by its label: empty it if you edit one. An `executor` gets one job per matrix, or
    with a journal one per row.
    """
    listed = as_treatments(codecs)
    each = matrices if isinstance(matrices, Iterable) else [matrices]
    if any(isinstance(treatment, Recipe) for treatment in listed):
        each, chosen = _resolved(each, listed)
    else:
        chosen = [{}] * len(listed)
    rows: dict[int, Row] = {}
    labels: dict[int, str] = {}

    def jobs() -> Iterator[tuple[Matrix, dict[int, Codec], Path | None]]:
        for number, matrix in enumerate(each):
            check_matrix(matrix)
            own = (
                found.get(matrix.name) if isinstance(treatment, Recipe) else treatment
                for treatment, found in zip(listed, chosen, strict=True)
            )
            numbered = {n: c for n, c in enumerate(own, number * len(listed)) if c is not None}
            labels.update({place: codec.label for place, codec in numbered.items()})
            if journal is None:
                yield matrix, numbered, None
                continue
            known = _read_page(page := as_path(journal) / f"{_fingerprint(matrix)}.json")
            for place, codec in numbered.items():
                if codec.label in known:
                    rows[place] = known[codec.label]
                else:
                    check_output(page)
                    yield matrix, {place: codec}, page

    def keep(result: tuple[dict[int, Row], Path | None]) -> None:
        fresh, page = result
        rows.update(fresh)
        if page:
            labelled = {labels[place]: row for place, row in fresh.items()}
            # Another sweep may share the journal.
            with locked(page), atomic_file(page) as file:
                file.write(json.dumps(_read_page(page) | labelled, default=float).encode())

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
    """The matrices again, and each recipe's codecs. A line may match any matrix of their model."""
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


def _rows(
    matrix: Matrix, codecs: dict[int, Codec], page: Path | None
) -> tuple[dict[int, Row], Path | None]:
    return {
        place: run_codec(matrix, codec).row() | {"floor": codec.floor(matrix)}
        for place, codec in progress(codecs.items(), matrix.name)
    }, page


def _read_page(page: Path) -> dict[str, Row]:
    known = read_json_object(page) if page.exists() else {}
    if not all(isinstance(row, dict) for row in known.values()):
        raise InputError(f"{page}: is not a page of a journal; remove it")
    return known


def _fingerprint(matrix: Matrix) -> str:
    digest = hashlib.sha256(repr((matrix, matrix.inputs, matrix.held_out)).encode())
    digest.update(matrix.weight.numpy().data)
    for stats in filter(None, (matrix.inputs, matrix.held_out)):
        for values in (stats.covariance, stats.sensitivity):
            digest.update(b"" if values is None else values.contiguous().numpy().data)
    return digest.hexdigest()[:32]


@checked
def rank_sweep(
    matrix: Matrix,
    ranks: Iterable[int] | None = None,
    *,
    bits: int = 16,
    whiten: bool = False,
    group: int | str = 32,
) -> pd.DataFrame:
    """`sweep` over `LowRank` codecs of rising rank, 32 by default, for about the cost of one.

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
