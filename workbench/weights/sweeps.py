"""Many codecs on one or more matrices, as a tidy table."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from workbench.errors import InputError, check_count
from workbench.models.tensors import check_finite
from workbench.progress import progress
from workbench.weights.codec import Codec, measure, run_codec
from workbench.weights.lowrank import LowRank
from workbench.weights.matrix import Matrix


def as_codecs(codecs: Codec | Iterable[Codec]) -> list[Codec]:
    listed = list(codecs) if isinstance(codecs, Iterable) else [codecs]
    if not listed:
        raise InputError("the list of codecs is empty")
    return listed


def sweep(matrices: Matrix | Iterable[Matrix], codecs: Codec | Iterable[Codec]) -> pd.DataFrame:
    """One row per matrix and codec: bytes written, and the errors after decoding them."""
    listed = as_codecs(codecs)
    each = [matrices] if isinstance(matrices, Matrix) else matrices
    pairs = ((matrix, codec) for matrix in each for codec in listed)
    total = len(each) * len(listed) if isinstance(each, list) else None
    return pd.DataFrame(
        run_codec(matrix, codec).row() | {"floor": codec.floor(matrix)}
        for matrix, codec in progress(pairs, "sweeping", total)
    )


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
