"""Input statistics in a safetensors file, read a matrix at a time.

The metadata's `manifest` lists, by group and matrix: its inputs, its tokens, and the entries that
hold its covariance (the lower triangle, row by row; matrices may share one) and its sensitivity.
Version 2 adds the manifest's hash, and a last entry with the CRC-32 of each of the others.
"""

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.checkpoints.shards import Pending, write_tensors
from workbench.checkpoints.tensors import TensorSource, check_finite
from workbench.core.errors import InputError
from workbench.core.files import StrPath, atomic_file, json_object
from workbench.core.mapping import ReadOnly
from workbench.weights.calibration.stats import InputStats

FORMAT, VERSIONS = "workbench-calibration", ("1", "2")  # the last is written
_CHECKSUMS = "checksums"
MAX_INPUTS = 2**17
Fingerprint = list[float] | int  # version 1 has the second

_PROJECTIONS, _TOLERANCE, _VERSION_1_ROWS = 4, 1e-3, 16


def lower_triangle(matrix: Tensor) -> Tensor:
    return torch.from_numpy(matrix.numpy()[np.tri(len(matrix), dtype=bool)])


def from_triangle(values: Tensor, size: int) -> Tensor:
    """Return the square matrix with this lower triangle, and zeros above it."""
    matrix = torch.zeros(size, size)
    matrix.numpy()[np.tri(size, dtype=bool)] = values.numpy()
    return matrix


def symmetric(lower: Tensor) -> Tensor:
    return lower.add_(lower.tril(-1).T)


def write(
    path: StrPath, groups: Mapping[str, Mapping[str, InputStats]], about: Mapping[str, Any]
) -> None:
    """Write groups of statistics. It holds one matrix's at a time, and so reads them twice."""
    tensors: list[Pending] = []
    manifest: dict[str, dict[str, list[Any]]] = {}
    checksums: list[int] = []

    def summed(make: Any, *where: Any) -> Tensor:
        values: Tensor = make(*where).float().contiguous()
        checksums.append(_checksum(values))
        return values

    def entry(count: int, *how: Any) -> str:
        tensors.append(Pending(str(len(tensors)), (count,), torch.float32, partial(summed, *how)))
        return tensors[-1].name

    for group, inputs in groups.items():
        manifest[group], last, shared = {}, None, None
        for name, stats in inputs.items():
            width, weights = len(stats.covariance), stats.sensitivity
            if stats.tokens and stats.covariance is not last:
                last, count = stats.covariance, width * (width + 1) // 2
                shared = entry(count, lambda i, n: lower_triangle(i[n].covariance), inputs, name)
            rows = None if weights is None else entry(len(weights), lambda values: values, weights)
            manifest[group][name] = [width, stats.tokens, shared if stats.tokens else None, rows]
    text = json.dumps({**about, "groups": manifest})
    tensors.append(
        Pending(_CHECKSUMS, (len(tensors),), torch.int32, lambda: torch.tensor(checksums))
    )
    metadata = {"format": FORMAT, "version": VERSIONS[-1], "manifest": text}
    with atomic_file(path) as file:
        write_tensors(file, tensors, metadata | {"manifest_sha256": _digest(text)})


def _checksum(values: Tensor) -> int:
    """Return the CRC-32 as a signed number, like the entry that holds it."""
    return int(np.uint32(zlib.crc32(values.numpy().data)).view(np.int32))


def _digest(manifest: str) -> str:
    return hashlib.sha256(manifest.encode()).hexdigest()


def _entry(file: Any, entry: str, what: str) -> Tensor:
    values: Tensor = file.get_tensor(entry)
    is_summed = file.metadata()["version"] != "1"
    if is_summed and _checksum(values) != file.get_tensor(_CHECKSUMS)[int(entry)]:
        raise InputError(f"{what} fails its checksum; calibrate again")
    return values


class StoredInputs(ReadOnly[str, InputStats]):
    """Statistics by name, from a file and the manifest's `records` of them."""

    def __init__(self, path: Path, records: dict[str, list[Any]]) -> None:
        self._path, self._entries = path, records
        self._last: tuple[object, Tensor] = (None, torch.zeros(0))  # neighbours share a covariance

    def __getitem__(self, name: str) -> InputStats:
        path, (width, tokens, covariance, sensitivity) = self._path, self._entries[name]
        if covariance is None:
            return InputStats.none(width)
        what = f"{path}: corrupt: {name}"
        with _opened(path) as file:
            if self._last[0] != covariance:
                self._last = (None, torch.zeros(0))
                matrix = from_triangle(_entry(file, covariance, what), width)
                check_finite(matrix, f"{path}: the covariance of {name}")
                self._last = covariance, symmetric(matrix)
            rows = None if sensitivity is None else _entry(file, sensitivity, what).clone()
        if rows is not None and not ((rows >= 0) & rows.isfinite()).all():
            raise InputError(f"{what} has an impossible sensitivity")
        return InputStats(self._last[1], tokens, rows)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: missing, cut short or not a calibration: {error}") from None


def read(path: Path) -> tuple[dict[str, StoredInputs], dict[str, Any]]:
    """Return the groups and the rest of the manifest, checked. No statistics are read yet."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        views = {name: file.get_slice(name) for name in list(file.keys())}
        shapes = {
            name: view.get_shape() for name, view in views.items() if view.get_dtype() == "F32"
        }
        sums = views.get(_CHECKSUMS)
        summed = sums and (sums.get_dtype(), sums.get_shape(), {*map(str, range(len(views) - 1))})
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path}: not a calibration; make one with weights.calibrate(...).save")
    if (version := metadata.get("version")) not in VERSIONS:
        raise InputError(
            f"{path}: calibration version {version!s:.20} is not supported, only 1 and 2"
        )
    if (version != "1" or sums) and (
        metadata.get("manifest_sha256") != _digest(metadata.get("manifest", ""))
        or summed != ("I32", [len(shapes)], {*shapes})
        or version == "1"
    ):
        raise InputError(f"{path}: corrupt: its header fails its checksum; calibrate again")
    about = json_object(metadata.get("manifest", ""), f"{path}: its manifest")
    try:
        groups = about.pop("groups")
        for width, tokens, covariance, rows in (r for g in groups.values() for r in g.values()):
            is_sound = type(width) is type(tokens) is int and 0 < width <= MAX_INPUTS
            if covariance is not None:
                is_sound &= tokens > 0 and shapes[covariance] == [width * (width + 1) // 2]
            if not is_sound or (rows is not None and len(shapes[rows]) != 1):
                raise ValueError(width)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path}: corrupt: its manifest does not describe its entries") from None
    return {key: StoredInputs(path, group) for key, group in groups.items()}, about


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
