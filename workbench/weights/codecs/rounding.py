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
class _EvenGrid(Codec):
    """Levels of `bits` bits, and some 16-bit numbers for each `group`."""

    bits: int = 4
    group: int | str = 32
    _numbers = 1

    def __post_init__(self) -> None:
        check_count("bits", self.bits)
        check_choice("bits", self.bits, range(2, 9))
        Groups(self.group)

    @property
    def setting(self) -> str:
        return f"{self.bits} bits"

    def size(self, shape: Shape) -> int:
        groups = math.prod(Groups(self.group).grid(shape))
        return 2 * self._numbers * groups + planes_size(self.bits, math.prod(shape))

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None if self.group == "tensor" else self.size(shape)


@dataclass(frozen=True)
class Rounding(_EvenGrid):
    """Round to 2**bits even steps, with one 16-bit step size per `group`.

    `group` is a number of neighbours in a row, "row" or "tensor". The grid has one more level
    below zero than above; as in llama.cpp's Q4_0, the step's sign turns that side to the group's
    largest weight.

    >>> codec = Rounding(2, group="row")
    >>> codec.decode(codec.encode(Matrix([[-2.0, -1.2, 0.3, 0.9]])), (1, 4)).tolist()
    [[-2.0, -1.0, 0.0, 1.0]]
    """

    @property
    def method(self) -> str:
        return f"rounding {Groups(self.group)}"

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


@dataclass(frozen=True)
class MinMax(_EvenGrid):
    """Round asymmetrically: 2**bits even steps from each `group`'s least value to its largest.

    The least value and the step are float16, as in llama.cpp's Q4_1.

    >>> codec = MinMax(2, group="row")
    >>> codec.decode(codec.encode(Matrix([[50.0, 51.2, 51.9, 53.0]])), (1, 4)).tolist()
    [[50.0, 51.0, 52.0, 53.0]]
    """

    _numbers = 2

    @property
    def method(self) -> str:
        return f"min-max {Groups(self.group)}"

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
