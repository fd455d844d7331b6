"""Activation-aware scaling: the columns that read strong inputs are rounded more finely."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.weights.codecs.codec import Shape, Wrapper, decode_checked, run_codec
from workbench.weights.codecs.packing import Unpacker, raw
from workbench.weights.matrix import Matrix

_ALPHAS = tuple(tenths / 10 for tenths in range(11))
_WEAKEST = 1e-4  # an input counts as at least this share of the strongest


@dataclass(frozen=True)
class Awq(Wrapper):
    """Any `base` codec, on columns multiplied by their input's size to the power `alpha`.

    This is AWQ's scaling (arXiv 2306.00978) without its clipping, and with RMS for the size. By
    default the base runs at each alpha of 0, 0.1 ... 1, and the least output error on the
    calibration wins. The scales take 16 bits for each input.
    """

    alpha: float | None = None
    uses_inputs = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (
            self.alpha is None or (isinstance(self.alpha, int | float) and 0 <= self.alpha <= 1)
        ):
            raise InputError(f"alpha must be from 0 to 1, or None to search; got {self.alpha!r}")

    @property
    def _step(self) -> str:
        return "AWQ" if self.alpha is None else f"AWQ (alpha {self.alpha:g})"

    def encode(self, matrix: Matrix) -> bytes:
        inputs = matrix.require_inputs()
        if inputs.is_empty:
            return self._scaled(matrix, torch.ones(matrix.shape[1]))[0]
        sizes = inputs.covariance.diagonal().sqrt()
        sizes = (sizes / sizes.max()).clamp_min(_WEAKEST)
        sizes /= sizes.min().sqrt()  # as far above 1 as below
        if self.alpha is not None:
            return self._scaled(matrix, sizes**self.alpha)[0]
        # Held-out inputs must not steer the search.
        fitted = Matrix(matrix.weight, inputs=inputs)
        trials = (self._scaled(matrix, sizes**alpha) for alpha in _ALPHAS)
        return min(trials, key=lambda trial: fitted.output_error(matrix.weight - trial[1]))[0]

    def _scaled(self, matrix: Matrix, scales: Tensor) -> tuple[bytes, Tensor]:
        """Return the bytes, and the weights that they decode to."""
        scales, inputs = scales.bfloat16().float(), matrix.require_inputs()
        inputs = replace(inputs, covariance=inputs.covariance / scales / scales[:, None])
        trip = run_codec(Matrix(matrix.weight * scales, matrix.name, inputs=inputs), self.base)
        return raw(scales.bfloat16()) + trip.data, trip.decoded / scales

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        fields = Unpacker(data)
        scales = fields.raw(torch.bfloat16, shape[1]).float()
        return decode_checked(self.base, fields.rest(), shape) / scales

    def _size_by_rows(self, shape: Shape) -> int | None:
        base = self.base.size_by_rows(shape)
        return None if base is None else 2 * shape[1] + base
