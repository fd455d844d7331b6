"""What several codecs share: groups of weights with one scale, and fields of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.core.errors import check_choice, check_count
from workbench.core.files import Reader
from workbench.weights.codecs.codec import Shape


@dataclass(frozen=True)
class Groups:
    """A `group` is a number of neighbours in a row, "row" or "tensor"."""

    group: int | str

    def __post_init__(self) -> None:
        if isinstance(self.group, str):
            check_choice("a named group", self.group, ("row", "tensor"))
        else:
            check_count("group", self.group)

    def __str__(self) -> str:
        return f"per {self.group}" if isinstance(self.group, str) else f"in groups of {self.group}"

    def grid(self, shape: Shape) -> Shape:
        """Return the shape of an array with one number for each group."""
        rows, columns, width = self._layout(shape)
        return rows, -(-columns // width)

    def split(self, values: Tensor, padding: str = "constant") -> Tensor:
        """Reshape a matrix to [*grid, width], padding each row's last group, by default with 0."""
        rows, columns, width = self._layout(values.shape)
        values = values.reshape(rows, columns)
        if spare := -columns % width:
            values = torch.nn.functional.pad(values, (0, spare), padding)
        return values.reshape(rows, -1, width)

    def join(self, groups: Tensor, shape: Sequence[int]) -> Tensor:
        return groups.flatten(1)[:, : self._layout(shape)[1]].reshape(shape)

    def peaks(self, values: Tensor) -> Tensor:
        return self.split(values).abs().amax(-1)

    def multiply(self, levels: Tensor, scales: Tensor) -> Tensor:
        """Multiply each level by its group's scale. Float32 `levels` may be overwritten."""
        return self.join(self.split(levels.float()).mul_(scales.float()[..., None]), levels.shape)

    def divisors(self, scales: Tensor, shape: Shape) -> Tensor:
        """Return each weight's scale, or 1 where that is zero."""
        nonzero = torch.where(scales == 0, 1.0, scales.float())
        return self.join(nonzero[..., None].expand(-1, -1, self._layout(shape)[2]), shape)

    def _layout(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Return rows, columns and group width. Per tensor, the matrix is one long row."""
        rows, columns = (1, shape[0] * shape[1]) if self.group == "tensor" else shape
        return rows, columns, columns if isinstance(self.group, str) else min(self.group, columns)


def raw(values: Tensor) -> bytes:
    return values.contiguous().flatten().view(torch.uint8).numpy().tobytes()


def bit_planes(codes: Tensor, bits: int) -> bytes:
    """Pack whole numbers below 2**bits, as one plane per bit."""
    small = codes.byte().contiguous().numpy()
    return b"".join(np.packbits(small & (1 << bit)).tobytes() for bit in range(bits))


class Unpacker(Reader):
    """Reads back, in turn, what `raw` and `bit_planes` wrote."""

    def raw(self, dtype: torch.dtype, *shape: int) -> Tensor:
        taken = bytearray(self.take(math.prod(shape) * dtype.itemsize, "this shape"))
        values = torch.frombuffer(taken, dtype=dtype) if taken else torch.zeros(0, dtype=dtype)
        return values.reshape(shape)

    def bit_planes(self, bits: int, *shape: int) -> Tensor:
        codes = np.zeros(math.prod(shape), np.uint8)
        planes = np.frombuffer(self.take(planes_size(bits, len(codes)), "this shape"), np.uint8)
        for plane in reversed(np.split(planes, bits)):
            codes += codes
            codes |= np.unpackbits(plane, count=len(codes))
        return torch.from_numpy(codes).reshape(shape)


def planes_size(bits: int, count: int) -> int:
    return bits * -(-count // 8)
