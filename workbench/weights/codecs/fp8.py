"""Eight-bit floating point."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.errors import check_choice
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Groups, Unpacker, raw
from workbench.weights.matrix import Matrix

_TYPES = {"E4M3": torch.float8_e4m3fn, "E5M2": torch.float8_e5m2}


@dataclass(frozen=True)
class Fp8(Codec):
    """E4M3 or E5M2 (arXiv 2209.05433). A float32 scale makes each `group` fill the type's range."""

    type: str = "E4M3"
    group: int | str = "row"
    bits = 8

    def __post_init__(self) -> None:
        check_choice("type", self.type, _TYPES)
        Groups(self.group)

    @property
    def method(self) -> str:
        return f"FP8 {self.type}"

    @property
    def setting(self) -> str:
        return str(Groups(self.group))

    def encode(self, matrix: Matrix) -> bytes:
        groups, largest = Groups(self.group), torch.finfo(_TYPES[self.type]).max
        scales = groups.peaks(matrix.weight) / largest
        scaled = (matrix.weight / groups.divisors(scales, matrix.shape)).clamp_(-largest, largest)
        return raw(scales) + raw(scaled.to(_TYPES[self.type]))

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        groups, fields = Groups(self.group), Unpacker(data)
        scales = fields.raw(torch.float32, *groups.grid(shape))
        return groups.multiply(fields.raw(_TYPES[self.type], *shape), scales)

    def size(self, shape: Shape) -> int:
        return 4 * math.prod(Groups(self.group).grid(shape)) + math.prod(shape)

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None if self.group == "tensor" else self.size(shape)
