"""Asymmetric rounding, for values that are not centred on zero."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.errors import check_choice, check_count
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Groups, Unpacker, bit_planes, planes_size, raw
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class MinMax(Codec):
    """Round to 2**bits even steps from each `group`'s least value to its largest.

    The least value and the step are float16, as in llama.cpp's Q4_1.

    >>> codec = MinMax(2, group="row")
    >>> codec.decode(codec.encode(Matrix([[50.0, 51.2, 51.9, 53.0]])), (1, 4)).tolist()
    [[50.0, 51.0, 52.0, 53.0]]
    """

    bits: int = 4
    group: int | str = 32

    def __post_init__(self) -> None:
        check_count("bits", self.bits)
        check_choice("bits", self.bits, range(2, 9))
        Groups(self.group)

    @property
    def method(self) -> str:
        return f"min-max {Groups(self.group)}"

    @property
    def setting(self) -> str:
        return f"{self.bits} bits"

    def encode(self, matrix: Matrix) -> bytes:
        groups, top = Groups(self.group), 2**self.bits - 1
        split = groups.split(matrix.weight, "replicate")
        least = split.amin(-1, keepdim=True).half()
        steps = ((split.amax(-1, keepdim=True) - least) / top).half()
        levels = ((split - least) / steps).nan_to_num_(0).round_().clamp_(0, top)
        return raw(least) + raw(steps) + bit_planes(groups.join(levels, matrix.shape), self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        groups, fields = Groups(self.group), Unpacker(data)
        least, steps = fields.raw(torch.float16, 2, *groups.grid(shape), 1).float()
        levels = groups.split(fields.bit_planes(self.bits, *shape))
        return groups.join(least + steps * levels, shape)

    def size(self, shape: Shape) -> int:
        scales = math.prod(Groups(self.group).grid(shape))
        return 4 * scales + planes_size(self.bits, math.prod(shape))

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None if self.group == "tensor" else self.size(shape)
