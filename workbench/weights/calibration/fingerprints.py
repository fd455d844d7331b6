"""A few numbers for each tensor, by which a saved calibration knows its own model."""

import math
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.tensors import TensorSource

Fingerprint = list[float] | int  # version 1 has the second

_PROJECTIONS, _TOLERANCE, _VERSION_1_ROWS = 4, 1e-3, 16


def as_fingerprint(stored: Any) -> Fingerprint:
    if type(stored) is int:
        return stored
    if len(stored) != _PROJECTIONS:
        raise ValueError(stored)
    return list(map(float, stored))


def vector_names(source: TensorSource) -> list[str]:
    """Its norms and biases."""
    return [name for name, info in source.tensors.items() if len(info.shape) == 1]


def fingerprints(source: TensorSource, matrices: Iterable[str]) -> dict[str, Fingerprint]:
    """Of these matrices, and of every vector."""
    return {name: _projected(source, name) for name in (*matrices, *vector_names(source))}


def is_same(source: TensorSource, name: str, fingerprint: Fingerprint) -> bool:
    if isinstance(fingerprint, int):
        count = source.matrices[name].shape[0]
        rows = source.rows(name, torch.arange(0, count, math.ceil(count / _VERSION_1_ROWS)))
        data = rows.bfloat16().contiguous().view(torch.int16).numpy().tobytes()
        return zlib.crc32(data) == fingerprint
    return math.dist(_projected(source, name), fingerprint) <= _TOLERANCE * math.hypot(*fingerprint)


def _projected(source: TensorSource, name: str) -> list[float]:
    """Random projections of every value. Unlike a hash, they outlast a scaling and its undoing."""
    runs: Iterable[tuple[Tensor, Tensor]]
    if name in source.matrices:
        (outputs, inputs), runs = source.matrices[name].shape, source.runs(name)
    else:
        vector = source.tensor(name).float().nan_to_num(0, 0, 0).reshape(1, -1)
        (outputs, inputs), runs = vector.shape, [(torch.arange(1), vector)]
    # numpy promises that this old generator's numbers never change.
    drawn = np.random.RandomState(0).standard_normal((outputs + inputs, _PROJECTIONS))
    left, right = torch.from_numpy(drawn).float().split([outputs, inputs])
    # In bfloat16, so that a model which is saved again in that type is still the same.
    parts = (
        (values.bfloat16().float() @ right * left[rows]).double().sum(0) for rows, values in runs
    )
    return sum(parts, torch.zeros(_PROJECTIONS)).tolist()
