"""Scaled columns: AWQ and SmoothQuant both move size from strong inputs into their weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.weights.codecs.codec import Shape, Wrapper, decode_checked, run_codec
from workbench.weights.codecs.packing import Unpacker, raw
from workbench.weights.matrix import Matrix

_ALPHAS = tuple(tenths / 10 for tenths in range(11))
_LEAST = 1e-5
_WEAKEST = 1e-4  # an input counts as at least this share of the strongest


class _Scaling(Wrapper):
    """Stores a bfloat16 scale for each column, which multiplies it to the `power`."""

    power = 1

    def _scaled(self, matrix: Matrix, scales: Tensor) -> tuple[bytes, Tensor]:
        """Return the bytes, and the weights that they decode to."""
        stored, inputs = scales.bfloat16(), matrix.inputs
        scales = stored.float() ** self.power
        inputs = inputs and replace(inputs, covariance=inputs.covariance / scales / scales[:, None])
        trip = run_codec(Matrix(matrix.weight * scales, matrix.name, inputs=inputs), self.base)
        return raw(stored) + trip.data, trip.decoded / scales

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        fields = Unpacker(data)
        scales = fields.raw(torch.bfloat16, shape[1]).float() ** self.power
        return decode_checked(self.base, fields.rest(), shape) / scales

    def _size_by_rows(self, shape: Shape) -> int | None:
        base = self.base.size_by_rows(shape)
        return None if base is None else 2 * shape[1] + base


@dataclass(frozen=True)
class Awq(_Scaling):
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


@dataclass(frozen=True)
class Smoothed(_Scaling):
    """SmoothQuant (arXiv 2211.10438), around the `base` codec of a recipe's `activations`.

    Each input channel is divided by peak**alpha / weight**(1 - alpha), from its largest magnitude
    on calibration text and its largest weight. The weights' column is multiplied by the same.
    """

    alpha: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.alpha, int | float) and 0 <= self.alpha <= 1):
            raise InputError(f"alpha must be from 0 to 1; got {self.alpha!r}")

    @property
    def _step(self) -> str:
        return f"SmoothQuant (alpha {self.alpha:g})"

    def encode(self, matrix: Matrix) -> bytes:
        raise InputError(
            f"{matrix.name}: Smoothed goes first in the codec of a matrix's inputs, as in "
            'activations={"mlp": Smoothed(Rounding(8))}; for weights alone, use Awq'
        )


@dataclass(frozen=True, eq=False)
class Scaled(_Scaling):
    """One side of `Smoothed`, once its `scales` are known: power 1 for weights, -1 for inputs."""

    scales: Tensor
    power: int = 1
    _step = "SmoothQuant"
    __eq__, __hash__ = object.__eq__, object.__hash__

    def encode(self, matrix: Matrix) -> bytes:
        return self._scaled(matrix, self.scales)[0]


def smoothing_scales(peaks: Tensor | None, columns: Tensor, alpha: float) -> Tensor:
    """Return SmoothQuant's scales; ones for an expert that no token reached."""
    if peaks is None:
        return torch.ones_like(columns)
    scales = peaks**alpha / columns.clamp_min(_LEAST) ** (1 - alpha)
    return torch.where(peaks > 0, scales.clamp_min(_LEAST), 1)
