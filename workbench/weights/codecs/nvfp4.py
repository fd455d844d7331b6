"""NVIDIA's 4-bit floating point, with two levels of scale."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Groups, Unpacker, bit_planes, planes_size, raw
from workbench.weights.matrix import Matrix

_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = torch.cat([_SIZES, -_SIZES])
_BLOCKS, _SCALE = Groups(16), torch.float8_e4m3fn


@dataclass(frozen=True)
class Nvfp4(Codec):
    """E2M1 weights, an E4M3 scale for each 16 of them, and one float32 scale for those scales."""

    bits = 4
    method = "NVFP4"
    setting = str(_BLOCKS)

    def encode(self, matrix: Matrix) -> bytes:
        wanted, largest = _BLOCKS.peaks(matrix.weight) / _SIZES[-1], torch.finfo(_SCALE).max
        unit = wanted.max() / largest
        scales = (wanted / (unit or 1.0)).clamp_max_(largest).to(_SCALE)
        sizes = matrix.weight.abs() / _BLOCKS.divisors(scales.float() * unit, matrix.shape)
        # Codes rise by 2 for each unit up to 2, then by 1 up to 4, then by a half. Ties go to even.
        codes = (2 * sizes).minimum(sizes + 2).minimum(sizes / 2 + 4).round_().clamp_max_(7)
        return raw(unit) + raw(scales) + bit_planes(codes + 8 * (matrix.weight < 0), self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        fields = Unpacker(data)
        scales = fields.raw(torch.float32) * fields.raw(_SCALE, *_BLOCKS.grid(shape)).float()
        return _BLOCKS.multiply(_E2M1[fields.bit_planes(self.bits, *shape).int()], scales)

    def size(self, shape: Shape) -> int:
        return 4 + math.prod(_BLOCKS.grid(shape)) + planes_size(self.bits, math.prod(shape))

    def _size_by_rows(self, shape: Shape) -> int:
        return self.size(shape)
