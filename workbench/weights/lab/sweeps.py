"""Many codecs on one or more matrices, as a tidy table."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.checkpoints.tensors import check_finite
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
from workbench.weights.codecs.codec import Codec, check_codec, measure, run_codec
from workbench.weights.codecs.low_rank import LowRank
from workbench.weights.matrix import Matrix

Row = dict[str, Any]


def as_codecs(codecs: Codec | Iterable[Codec]) -> list[Codec]:
    listed = list(codecs) if isinstance(codecs, Iterable) else [codecs]
    if not listed:
        raise InputError("the list of codecs is empty")
    for codec in listed:
        check_codec(codec)
    return listed


def sweep(
    matrices: Matrix | Iterable[Matrix],
    codecs: Codec | Iterable[Codec],
    *,
    executor: Executor | None = None,
    journal: StrPath | None = None,
) -> pd.DataFrame:
    """One row per matrix and codec: bytes written, and the errors after decoding them.

    A `journal` is a folder that keeps each finished row, so that an interrupted sweep resumes. It
    knows a codec by its label: empty it if you edit one. An `executor` gets one job per matrix, or
    with a journal one per row.
    """
    listed = as_codecs(codecs)
    each = [matrices] if isinstance(matrices, Matrix) else matrices
    rows: dict[int, Row] = {}

    def jobs() -> Iterator[tuple[Matrix, dict[int, Codec], Path | None]]:
        for number, matrix in enumerate(each):
            numbered = dict(enumerate(listed, number * len(listed)))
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
            labelled = {listed[place % len(listed)].label: row for place, row in fresh.items()}
            # Another sweep may share the journal.
            with locked(page), atomic_file(page) as file:
                file.write(json.dumps(_read_page(page) | labelled, default=float).encode())

    total = len(each) * (len(listed) if journal else 1) if isinstance(each, list) else None
    for result in run_jobs(_rows, jobs(), total, "sweeping", executor, salvage=keep):
        keep(result)
    return pd.DataFrame([rows[place] for place in sorted(rows)])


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
