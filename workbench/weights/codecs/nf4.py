"""NormalFloat: sixteen levels at quantiles of the normal distribution."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Groups, Unpacker, bit_planes, planes_size, raw
from workbench.weights.matrix import Matrix


def _levels() -> Tensor:
    """Return NF4's levels: seven below zero, zero itself and eight above, from -1 to 1."""
    tail = (1 / 30 + 1 / 32) / 2
    odds = torch.cat([torch.linspace(tail, 0.5, 8)[:-1], torch.linspace(0.5, 1 - tail, 9)])
    quantiles: Tensor = torch.special.ndtri(odds)
    return quantiles / torch.where(quantiles < 0, -quantiles[0], quantiles[-1])


LEVELS = _levels()


@dataclass(frozen=True)
class Nf4(Codec):
    """QLoRA's 4-bit type (arXiv 2305.14314), with the largest size in each `group` as float32.

    Those sizes are not quantized again, so groups of 64 take 4.5 bits per weight.
    """

    group: int | str = 64
    bits = 4
    method = "NF4"

    def __post_init__(self) -> None:
        Groups(self.group)

    @property
    def setting(self) -> str:
        return str(Groups(self.group))

    def encode(self, matrix: Matrix) -> bytes:
        groups = Groups(self.group)
        peaks = groups.peaks(matrix.weight)
        scaled = matrix.weight / groups.divisors(peaks, matrix.shape)
        codes = torch.bucketize(scaled, (LEVELS[:-1] + LEVELS[1:]) / 2, out_int32=True)
        return raw(peaks) + bit_planes(codes, self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        groups, fields = Groups(self.group), Unpacker(data)
        peaks = fields.raw(torch.float32, *groups.grid(shape))
        return groups.multiply(LEVELS[fields.bit_planes(self.bits, *shape).int()], peaks)

    def size(self, shape: Shape) -> int:
        peaks = math.prod(Groups(self.group).grid(shape))
        return 4 * peaks + planes_size(self.bits, math.prod(shape))

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None if self.group == "tensor" else self.size(shape)
