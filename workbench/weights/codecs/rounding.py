"""Codecs that round each weight to a grid, with no regard for the others."""

from dataclasses import dataclass

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.core.errors import InputError, check_choice, check_count
from workbench.weights.codecs.codec import Codec, Shape, check_length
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
        if isinstance(self.group, str):
            check_choice("a named group", self.group, ("row", "tensor"))
        else:
            check_count("group", self.group)

    @property
    def method(self) -> str:
        per = f"per {self.group}" if isinstance(self.group, str) else f"in groups of {self.group}"
        return f"rounding {per}"

    @property
    def setting(self) -> str:
        return f"{self.bits} bits"

    def encode(self, matrix: Matrix) -> bytes:
        return self.pack(matrix.weight)

    def pack(self, values: Tensor) -> bytes:
        steps, half = self._steps(values), 2 ** (self.bits - 1)
        divisors = self._divisors(steps, (values.shape[0], values.shape[1]))
        return self._bytes(steps, (values / divisors).round_().clamp_(-half, half - 1))

    def _steps(self, values: Tensor) -> Tensor:
        rows, columns, width = self._layout((values.shape[0], values.shape[1]))
        groups = _grouped(values.reshape(rows, columns), width)
        low, high = groups.amin(-1), groups.amax(-1)
        return (torch.where(high > -low, high, low) / -(1 << (self.bits - 1))).bfloat16()

    def _divisors(self, steps: Tensor, shape: Shape) -> Tensor:
        """Each weight's step."""
        _, columns, width = self._layout(shape)
        divisors = torch.where(steps == 0, 1.0, steps.float())[..., None].expand(-1, -1, width)
        return divisors.flatten(1)[:, :columns].reshape(shape)

    def _bytes(self, steps: Tensor, levels: Tensor) -> bytes:
        """The steps as bfloat16, which cannot overflow, then the levels as one plane per bit."""
        codes = levels.add_(2 ** (self.bits - 1)).byte().contiguous().numpy()
        planes = [np.packbits(codes & (1 << bit)).tobytes() for bit in range(self.bits)]
        return b"".join([steps.view(torch.int16).numpy().tobytes(), *planes])

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        check_length(self, data, self.size(shape))
        rows, columns, width = self._layout(shape)
        step_bytes = 2 * rows * -(-columns // width)
        steps = torch.frombuffer(bytearray(data[:step_bytes]), dtype=torch.bfloat16)
        codes = np.zeros(rows * columns, np.uint8)
        for plane in np.frombuffer(data, np.uint8, offset=step_bytes).reshape(self.bits, -1)[::-1]:
            codes += codes
            codes |= np.unpackbits(plane, count=len(codes))
        levels = _grouped(torch.from_numpy(codes).reshape(rows, columns), width).float()
        values = levels.sub_(2 ** (self.bits - 1)).mul_(steps.float().reshape(rows, -1, 1))
        return values.flatten(1)[:, :columns].reshape(shape)

    def size(self, shape: Shape) -> int:
        rows, columns, width = self._layout(shape)
        return 2 * rows * -(-columns // width) + self.bits * -(-rows * columns // 8)

    def _layout(self, shape: Shape) -> tuple[int, int, int]:
        """Rows, columns and group width; per tensor, the matrix counts as one long row."""
        rows, columns = (1, shape[0] * shape[1]) if self.group == "tensor" else shape
        return rows, columns, columns if isinstance(self.group, str) else min(self.group, columns)


def _grouped(values: Tensor, width: int) -> Tensor:
    if spare := -values.shape[1] % width:
        values = torch.nn.functional.pad(values, (0, spare))
    return values.reshape(len(values), -1, width)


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
