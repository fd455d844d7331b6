"""Codecs that store two thin factors, alone or on top of another codec."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count
from workbench.weights.codecs.codec import Codec, Shape, check_length, decode_checked, run_codec
from workbench.weights.codecs.rounding import Rounding
from workbench.weights.matrix import Matrix
from workbench.weights.svd import error_floor, factorize

FACTOR_BITS = (2, 3, 4, 5, 6, 7, 8, 16, 32)


@dataclass(frozen=True)
class _Floats:
    """Factors left as floating point, behind the same three methods as `Rounding`."""

    dtype: torch.dtype

    def pack(self, values: Tensor) -> bytes:
        return values.to(self.dtype).numpy().tobytes()

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return torch.frombuffer(bytearray(data), dtype=self.dtype).reshape(shape).float()

    def size(self, shape: Shape) -> int:
        return shape[0] * shape[1] * self.dtype.itemsize


@dataclass(frozen=True)
class LowRank(Codec):
    """Truncated SVD, at no more than the matrix's full rank.

    Factors are float16 or float32, or rounded to 2 to 8 `bits` with a step per `group` of each
    component. `whiten` minimises output error instead of weight error, and needs a calibration.
    `fast` skips the whole decomposition: use it for one low rank of a large matrix.
    """

    rank: int
    bits: int = 16
    _: KW_ONLY
    whiten: bool = False
    group: int | str = 32
    fast: bool = False

    def __post_init__(self) -> None:
        check_count("rank", self.rank)
        check_choice("bits", self.bits, FACTOR_BITS)
        if self.group == "tensor":
            raise InputError('factors take a step per component or finer: use "row" or a number')
        Rounding(group=self.group)

    @property
    def method(self) -> str:
        name = f"{'fast ' * self.fast}{'whitened ' * self.whiten}SVD, {self.bits}-bit factors"
        return name if self.group == 32 else f"{name} (group {self.group})"

    @property
    def setting(self) -> str:
        return f"rank {self.rank}"

    @property
    def uses_inputs(self) -> bool:
        return self.whiten

    def floor(self, matrix: Matrix) -> float:
        if self.fast:
            return math.nan
        return float(error_floor(matrix.singular_values)[min(self.rank, *matrix.shape)])

    def encode(self, matrix: Matrix) -> bytes:
        if self.fast:
            inputs = matrix.require_inputs() if self.whiten else None
            factors = factorize(matrix.weight, self.rank, inputs=inputs, fast=True)
        else:
            factors = matrix.factors(whiten=self.whiten)
        sides = (factors.left, factors.right)
        return b"".join(self._numbers.pack(side[: self.rank]) for side in sides)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        left, right = self.decode_factors(data, shape)
        return left.T @ right

    def decode_factors(self, data: bytes, shape: Shape) -> tuple[Tensor, Tensor]:
        check_length(self, data, self.size(shape))
        left, right = self._factor_shapes(shape)
        middle = self._numbers.size(left)
        return self._numbers.decode(data[:middle], left), self._numbers.decode(data[middle:], right)

    def size(self, shape: Shape) -> int:
        return sum(map(self._numbers.size, self._factor_shapes(shape)))

    def _factor_shapes(self, shape: Shape) -> tuple[Shape, Shape]:
        rank = min(self.rank, *shape)
        return (rank, shape[0]), (rank, shape[1])

    @property
    def _numbers(self) -> Rounding | _Floats:
        if self.bits <= 8:
            return Rounding(self.bits, self.group)
        return _Floats(torch.float16 if self.bits == 16 else torch.float32)


@dataclass(frozen=True)
class Corrected(Codec):
    """Any `base` codec, plus a low-rank `correction` of what it missed."""

    base: Codec
    correction: LowRank

    def __post_init__(self) -> None:
        if not isinstance(self.base, Codec) or not isinstance(self.correction, LowRank):
            raise InputError(
                "Corrected takes two codecs, as in Corrected(Rounding(3), LowRank(16))"
            )

    @property
    def method(self) -> str:
        return f"{self.base.label} + {self.correction.method}"

    @property
    def setting(self) -> str:
        return self.correction.setting

    @property
    def rank(self) -> int:
        return self.correction.rank

    @property
    def bits(self) -> float:
        return getattr(self.base, "bits", math.nan)

    @property
    def uses_inputs(self) -> bool:
        return self.base.uses_inputs or self.correction.uses_inputs

    def encode(self, matrix: Matrix) -> bytes:
        base = run_codec(matrix, self.base)
        return base.data + self.correction.encode(matrix.residual(base.decoded))

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        middle = -self.correction.size(shape)
        correction = self.correction.decode(data[middle:], shape)
        return correction.add_(decode_checked(self.base, data[:middle], shape))
