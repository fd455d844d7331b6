"""One weight matrix, with its inputs and the factorings already paid for."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from workbench.checkpoints.fused import (
    fused,
    matching,
    part_names,
    part_rows,
    select_parts,
    whole_of,
)
from workbench.checkpoints.names import Patterns
from workbench.checkpoints.open import open_checkpoint
from workbench.checkpoints.tensors import TensorSource, check_finite, several
from workbench.core.errors import InputError
from workbench.core.files import StrPath
from workbench.models.load import load_model
from workbench.weights import svd
from workbench.weights.calibration.calibrate import Calibration, check_calibration
from workbench.weights.calibration.stats import InputStats
from workbench.weights.svd import Factors

T = TypeVar("T")
Source = StrPath | TensorSource | torch.nn.Module


class Matrix:
    """`weight` is float32 [outputs, inputs].

    Codecs may fit to `inputs`. Output error is measured on `held_out` if there is one, else on
    `inputs`. `nbytes` is the size to beat; by default that of the values as given.
    """

    def __init__(
        self,
        weight: Tensor | ArrayLike,
        name: str = "matrix",
        *,
        inputs: InputStats | None = None,
        held_out: InputStats | None = None,
        nbytes: int | None = None,
    ) -> None:
        try:
            given = torch.as_tensor(weight).detach()
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"need an array of weights, or use load_matrix; got {weight!r:.60}"
            ) from None
        if given.ndim != 2 or not given.numel():
            raise InputError(f"{name}: need a matrix, got shape {tuple(given.shape)}")
        self.weight = given.to("cpu", torch.float32, copy=True).contiguous()
        check_finite(self.weight, name)
        self.name, self.inputs, self.held_out = name, inputs, held_out
        self.shape = (given.shape[0], given.shape[1])
        self.nbytes = nbytes or (given if given.is_floating_point() else self.weight).nbytes
        for stats in (inputs, held_out):
            if stats and len(stats.covariance) != self.shape[1]:
                raise InputError(
                    f"{name}: takes {self.shape[1]} inputs, but its statistics are of "
                    f"{len(stats.covariance)}"
                )
        self.beside: Mapping[str, str] = {}  # its model's matrices, by each name that they have
        self._factored: dict[Hashable, Any] = {}
        self._residual: Matrix | None = None

    def __repr__(self) -> str:
        outputs, inputs = self.shape
        return f"<{self.name}: {outputs} outputs x {inputs} inputs, {self.nbytes:,} bytes>"

    def require_inputs(self) -> InputStats:
        if self.inputs is None:
            raise InputError(f"{self.name}: has no input statistics; pass a calibration")
        return self.inputs

    def part(self, rows: Tensor, name: str) -> "Matrix":
        """Return some rows as a matrix of their own, with the same inputs."""
        inputs, held_out = (
            s if s is None or s.sensitivity is None else replace(s, sensitivity=s.sensitivity[rows])
            for s in (self.inputs, self.held_out)
        )
        nbytes = self.nbytes * len(rows) // self.shape[0]
        return Matrix(self.weight[rows], name, inputs=inputs, held_out=held_out, nbytes=nbytes)

    def factored(self, key: Hashable, factor: Callable[[], T]) -> T:
        """Return a factoring of the weights or their inputs, computed once for all codecs."""
        if key not in self._factored:
            self._factored[key] = factor()
        found: T = self._factored[key]
        return found

    def factors(self, *, whiten: bool = False) -> Factors:
        """Return the whole decomposition. Every rank is a slice of it."""
        inputs = self.require_inputs() if whiten else None
        return self.factored(("svd", whiten), lambda: svd.factorize(self.weight, inputs=inputs))

    @cached_property
    def singular_values(self) -> Tensor:
        if ("svd", False) in self._factored:
            return self.factors().singular_values
        return svd.singular_values(self.weight)

    def residual(self, approximation: Tensor) -> "Matrix":
        """Return what `approximation` misses. The latest one is kept, and its factors with it."""
        missed = self.weight - approximation
        if self._residual is None or not torch.equal(self._residual.weight, missed):
            self._residual = Matrix(missed, self.name, inputs=self.inputs)
        return self._residual

    def bits_per_weight(self, nbytes: float) -> float:
        return 8 * nbytes / self.weight.numel()

    def weight_error(self, difference: Tensor) -> float:
        """Return the Frobenius norm of a change to the weights, over that of the weights."""
        return _root_ratio(_energy(difference), self.weight_energy)

    def output_error(self, difference: Tensor) -> float:
        """Return the RMS change of the outputs over their RMS; NaN if no inputs are known."""
        if self.scoring_covariance is None:
            return math.nan
        return _root_ratio(_energy(difference, self.scoring_covariance), self.output_energy)

    @property
    def scored_on(self) -> str:
        if self.scoring_covariance is None:
            return ""
        return "held-out" if self.held_out else "calibration"

    @cached_property
    def scoring_covariance(self) -> Tensor | None:
        stats = self.held_out or self.inputs
        return None if stats is None or stats.is_empty else stats.covariance.float()

    @cached_property
    def weight_energy(self) -> float:
        return _energy(self.weight)

    @cached_property
    def output_energy(self) -> float:
        return _energy(self.weight, self.scoring_covariance)


def check_matrix(matrix: object) -> None:
    if not isinstance(matrix, Matrix):
        raise InputError(f"need a Matrix(weight), or load_matrix's; got {type(matrix).__name__}")


def _energy(values: Tensor, covariance: Tensor | None = None) -> float:
    # Row by row, then in float64: one float32 norm of a large matrix drifts by 0.1 %.
    if covariance is None:
        return float(values.norm(dim=1).double().square().sum())
    return max(float((values @ covariance).mul_(values).sum(1).double().sum()), 0.0)


def _root_ratio(part: float, whole: float) -> float:
    return math.sqrt(part / whole) if whole else (math.inf if part else 0.0)


def open_source(source: Source) -> TensorSource:
    if isinstance(source, torch.nn.Module):
        return load_model(source)
    return source if isinstance(source, TensorSource) else open_checkpoint(source)


def load_matrix(source: Source, name: str, calibration: Calibration | None = None) -> Matrix:
    """Read one matrix of a checkpoint or live model, by name or by a pattern that fits only it."""
    source = open_source(source)
    if len(found := matching(source, name)) > 1:
        raise several(source.name, name, found)
    if (info := source.matrices.get(found[0])) is None:
        whole = load_matrix(source, whole_of(source, found[0]), calibration)
        rows = part_rows(fused(source)[whole.name], whole.shape[0])
        return whole.part(rows[part_names(whole.name).index(found[0])], found[0])
    inputs = held_out = None
    if calibration:
        check_calibration(calibration)
        calibration.check_model(source, [info.name])
        calibration.check_covers([info.name])
        inputs = calibration.inputs[info.name]
        held_out = calibration.held_out.get(info.name)
    weight = source.matrix(info.name)
    matrix = Matrix(weight, info.name, inputs=inputs, held_out=held_out, nbytes=info.nbytes)
    matrix.beside = source.matrix_names
    return matrix


def load_matrices(
    source: Source, select: Patterns | None = None, calibration: Calibration | None = None
) -> Iterator[Matrix]:
    """Read the selected matrices, one at a time."""
    opened = open_source(source)
    return (load_matrix(opened, name, calibration) for name in select_parts(opened, select))
