"""Many codecs on one or more matrices, as a tidy table."""

import hashlib
import json
from collections import deque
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
from workbench.core.files import StrPath, atomic_file, read_json_object
from workbench.core.jobs import run_jobs
from workbench.core.progress import progress
from workbench.weights.codecs.codec import Codec, check_codec, measure, run_codec
from workbench.weights.codecs.low_rank import LowRank
from workbench.weights.matrix import Matrix

Rows = dict[str, dict[str, Any]]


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

    An `executor` gets one job per matrix. A `journal` is a folder that keeps finished rows, so
    that an interrupted sweep resumes. It knows a codec by its label: empty it if you edit one.
    """
    listed = as_codecs(codecs)
    each = [matrices] if isinstance(matrices, Matrix) else matrices
    finished: deque[tuple[Path | None, Rows]] = deque()

    def jobs() -> Iterator[tuple[Matrix, list[Codec]]]:
        for matrix in each:
            page = None if journal is None else Path(journal, f"{_fingerprint(matrix)}.json")
            known = read_json_object(page) if page and page.exists() else {}
            finished.append((page, known))
            yield matrix, [codec for codec in listed if codec.label not in known]

    rows, total = [], len(each) if isinstance(each, list) else None
    for fresh in run_jobs(_rows, jobs(), total, "sweeping", executor):
        page, known = finished.popleft()
        if page and fresh:
            with atomic_file(page) as file:
                file.write(json.dumps(known | dict(fresh), default=float).encode())
        new = (row for _, row in fresh)
        rows += [known.get(codec.label) or next(new) for codec in listed]
    return pd.DataFrame(rows)


def _rows(matrix: Matrix, codecs: list[Codec]) -> list[tuple[str, dict[str, Any]]]:
    return [
        (codec.label, run_codec(matrix, codec).row() | {"floor": codec.floor(matrix)})
        for codec in progress(codecs, matrix.name)
    ]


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
