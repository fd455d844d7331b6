"""Codecs that round each weight to a grid, with no regard for the others."""

import math
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.codecs.packing import Fields, Groups, bit_planes, planes_size, raw
from workbench.weights.matrix import Matrix

GGML_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")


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
        groups, half = Groups(self.group), 2 ** (self.bits - 1)
        steps = signed_steps(values, self.bits, groups)
        divisors = groups.divisors(steps, (values.shape[0], values.shape[1]))
        return self._bytes(steps, (values / divisors).round_().clamp_(-half, half - 1))

    def _bytes(self, steps: Tensor, levels: Tensor) -> bytes:
        return raw(steps) + bit_planes(levels.add_(2 ** (self.bits - 1)), self.bits)

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        groups, fields = Groups(self.group), Fields(data)
        steps = fields.raw(torch.bfloat16, *groups.grid(shape))
        levels = fields.bit_planes(self.bits, *shape).float().sub_(2 ** (self.bits - 1))
        return groups.multiply(levels, steps)

    def size(self, shape: Shape) -> int:
        steps = math.prod(Groups(self.group).grid(shape))
        return 2 * steps + planes_size(self.bits, math.prod(shape))


def signed_steps(values: Tensor, bits: int, groups: Groups) -> Tensor:
    """Each puts its group's largest weight on the lowest level. bfloat16 cannot overflow."""
    split = groups.split(values)
    low, high = split.amin(-1), split.amax(-1)
    return (torch.where(high > -low, high, low) / -(1 << (bits - 1))).bfloat16()


@dataclass(frozen=True)
class Ggml(Codec):
    """One of llama.cpp's block formats, such as Q4_0, Q8_0 or MXFP4, through `gguf`."""

    type: str = "Q4_0"

    def __post_init__(self) -> None:
        check_choice("type", self.type, GGML_TYPES)

    @property
    def method(self) -> str:
        return "llama.cpp formats"

    @property
    def setting(self) -> str:
        return self.type

    def encode(self, matrix: Matrix) -> bytes:
        kind = gguf.GGMLQuantizationType[self.type]
        block, _ = gguf.GGML_QUANT_SIZES[kind]
        if matrix.shape[1] % block:
            raise InputError(
                f"{matrix.name}: {self.type} needs rows that are a multiple of {block} long, "
                f"not {matrix.shape[1]}"
            )
        with np.errstate(all="ignore"):  # an overflow is named when the result is checked
            return gguf.quantize(matrix.weight.numpy(), kind).tobytes()

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        kind = gguf.GGMLQuantizationType[self.type]
        rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        check_length(self, data, rows * row_bytes)
        with np.errstate(all="ignore"):
            blocks = np.frombuffer(data, np.uint8).reshape(rows, row_bytes)
            return torch.from_numpy(gguf.dequantize(blocks, kind))
