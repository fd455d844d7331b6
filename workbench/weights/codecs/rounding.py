"""Round-to-nearest on an even grid."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.coding.compiled import compiled
from workbench.coding.trellis import Floats
from workbench.core.errors import check_choice, check_count
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Groups, Unpacker, bit_planes, planes_size, raw
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class Rounding(Codec):
    """Round to 2**bits even steps, with one 16-bit step size per `group`.

    `group` is a number of neighbours in a row, "row" or "tensor". The grid has one more level
    below zero than above; as in llama.cpp's Q4_0, the step's sign turns that side to the group's
    largest weight.

    >>> codec = Rounding(2, group="row")
    >>> codec.decode(codec.encode(Matrix([[-2.0, -1.2, 0.3, 0.9]])), (1, 4)).tolist()
    [[-2.0, -1.0, 0.0, 1.0]]
    """

    bits: int = 4
    group: int | str = 32

    def __post_init__(self) -> None:
        check_count("bits", self.bits)
        check_choice("bits", self.bits, range(2, 9))
        Groups(self.group)

    @property
    def method(self) -> str:
        return f"rounding {Groups(self.group)}"

    @property
    def setting(self) -> str:
        return f"{self.bits} bits"

    def encode(self, matrix: Matrix) -> bytes:
        return self.pack(matrix.weight)

    def pack(self, values: Tensor) -> bytes:
        groups = Groups(self.group)
        steps = signed_steps(values, self.bits, groups)
        split = groups.split(values).flatten(0, 1).contiguous()
        codes = _round(split.numpy(), steps.float().flatten().numpy(), 2 ** (self.bits - 1))
        joined = groups.join(torch.from_numpy(codes).view(*steps.shape, -1), values.shape)
        return raw(steps) + bit_planes(joined, self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        groups, fields = Groups(self.group), Unpacker(data)
        steps = fields.raw(torch.bfloat16, *groups.grid(shape))
        levels = fields.bit_planes(self.bits, *shape).sub_(2 ** (self.bits - 1)).view(torch.int8)
        return groups.multiply(levels, steps)

    def size(self, shape: Shape) -> int:
        steps = math.prod(Groups(self.group).grid(shape))
        return 2 * steps + planes_size(self.bits, math.prod(shape))

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None if self.group == "tensor" else self.size(shape)


def signed_steps(values: Tensor, bits: int, groups: Groups) -> Tensor:
    """Return steps that put each group's largest weight on the lowest level, as bfloat16."""
    split = groups.split(values)
    low, high = split.amin(-1), split.amax(-1)
    return (torch.where(high > -low, high, low) / -(1 << (bits - 1))).bfloat16()


@compiled
def _round(groups: Floats, steps: Floats, half: int) -> NDArray[np.uint8]:
    """Return each weight's nearest level, counted from the lowest. A group is a row here."""
    codes = np.empty(groups.shape, np.uint8)
    lowest, highest = np.float32(-half), np.float32(half - 1)
    for group in range(len(groups)):
        step = steps[group] if steps[group] else np.float32(1)
        for at in range(groups.shape[1]):
            level = min(max(np.rint(groups[group, at] / step), lowest), highest)
            codes[group, at] = np.int32(level - lowest)
    return codes
