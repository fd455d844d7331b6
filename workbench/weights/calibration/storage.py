"""Input statistics in a safetensors file, version 1, read a matrix at a time.

The metadata's `manifest` lists, by group and matrix: its inputs, its tokens, and the entries that
hold its covariance (the lower triangle, row by row; matrices may share one) and its sensitivity.
"""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.checkpoints.shards import Pending, write_tensors
from workbench.checkpoints.tensors import check_finite
from workbench.core.errors import InputError
from workbench.core.files import StrPath, atomic_file, json_object
from workbench.weights.calibration.stats import InputStats

FORMAT, VERSION = "workbench-calibration", 1
MAX_INPUTS = 2**17


def lower_triangle(matrix: Tensor) -> Tensor:
    return torch.from_numpy(matrix.numpy()[np.tri(len(matrix), dtype=bool)])


def from_triangle(values: Tensor, size: int) -> Tensor:
    """With zeros above the diagonal."""
    matrix = torch.zeros(size, size)
    matrix.numpy()[np.tri(size, dtype=bool)] = values.numpy()
    return matrix


def write(
    path: StrPath, groups: Mapping[str, Mapping[str, InputStats]], about: Mapping[str, Any]
) -> None:
    """Holds one matrix's statistics at a time, and so goes through them twice."""
    tensors: list[Pending] = []
    manifest: dict[str, dict[str, list[Any]]] = {}

    def entry(count: int, make: Any, *where: Any) -> str:
        tensors.append(Pending(str(len(tensors)), (count,), torch.float32, partial(make, *where)))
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
    with atomic_file(path) as file:
        write_tensors(file, tensors, {"format": FORMAT, "version": str(VERSION), "manifest": text})


class StoredInputs(Mapping[str, InputStats]):
    """Statistics by name. `places` has the file and the manifest's record of each."""

    def __init__(self, places: dict[str, tuple[Path, list[Any]]], owner: object = None) -> None:
        self.places, self._owner = places, owner  # the files may last only as long as their owner
        self._last: tuple[object, Tensor] = (None, torch.zeros(0))  # neighbours share a covariance

    def __getitem__(self, name: str) -> InputStats:
        path, (width, tokens, covariance, sensitivity) = self.places[name]
        if covariance is None:
            return InputStats.none(width)
        with _opened(path) as file:
            if self._last[0] != (path, covariance):
                self._last = (None, torch.zeros(0))
                matrix = from_triangle(file.get_tensor(covariance), width)
                check_finite(matrix, f"{path}: the covariance of {name}")
                self._last = (path, covariance), matrix.add_(matrix.tril(-1).T)
            rows = None if sensitivity is None else file.get_tensor(sensitivity).clone()
        if rows is not None and not ((rows >= 0) & rows.isfinite()).all():
            raise InputError(f"{path}: corrupt: {name} has an impossible sensitivity")
        return InputStats(self._last[1], tokens, rows)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: missing, cut short or not a calibration: {error}") from None


def read(path: Path) -> tuple[dict[str, StoredInputs], dict[str, Any]]:
    """The groups, and the rest of the manifest. Checks the structure, and reads no statistics."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        views = {name: file.get_slice(name) for name in list(file.keys())}
        shapes = {
            name: view.get_shape() for name, view in views.items() if view.get_dtype() == "F32"
        }
    if metadata.get("format") != FORMAT:
        raise InputError(f"{path}: not a calibration; make one with weights.calibrate(...).save")
    if (version := metadata.get("version")) != str(VERSION):
        raise InputError(
            f"{path}: calibration version {version!s:.20} is not supported, only {VERSION}"
        )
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
    places = {
        key: {name: (path, record) for name, record in group.items()}
        for key, group in groups.items()
    }
    return {key: StoredInputs(found) for key, found in places.items()}, about
