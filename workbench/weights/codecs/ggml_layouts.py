"""A checkpoint's matrix in ggml blocks, where a GGUF file lays it out in another way."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.weights.codecs.codec import Shape
from workbench.weights.codecs.ggml import GgmlBlocks
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class Reordered(GgmlBlocks):
    """A `codec` on the `columns` in this order, which decides the weights that share a block."""

    codec: GgmlBlocks
    columns: tuple[int, ...] = field(repr=False)

    @property
    def setting(self) -> str:
        return self.codec.setting

    @property
    def uses_inputs(self) -> bool:
        return self.codec.uses_inputs

    def encode(self, matrix: Matrix) -> bytes:
        order = torch.tensor(self.columns)
        inputs = matrix.require_inputs().reordered(order) if self.uses_inputs else None
        return self.codec.encode(Matrix(matrix.weight[:, order], matrix.name, inputs=inputs))

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return self.codec.decode(data, shape)[:, torch.tensor(self.columns).argsort()]

    def rows_of(self, data: bytes, shape: Shape, rows: Tensor) -> bytes:
        return self.codec.rows_of(data, shape, rows)

    def _size_by_rows(self, shape: Shape) -> int | None:
        return self.codec.size_by_rows(shape)


@dataclass(frozen=True)
class ByRows(GgmlBlocks):
    """A codec for each row, for a matrix that is cut into tensors of several types."""

    codecs: tuple[GgmlBlocks, ...] = field(repr=False)

    @property
    def setting(self) -> str:
        return " and ".join(codec.setting for codec, _ in self._parts())

    @property
    def uses_inputs(self) -> bool:
        return any(codec.uses_inputs for codec, _ in self._parts())

    def _parts(self) -> Iterator[tuple[GgmlBlocks, Tensor]]:
        for codec in dict.fromkeys(self.codecs):
            yield codec, torch.tensor([n for n, own in enumerate(self.codecs) if own == codec])

    def _split(self, data: bytes, width: int) -> Iterator[tuple[GgmlBlocks, Tensor, bytes]]:
        for codec, rows in self._parts():
            size = codec.size_by_rows((len(rows), width))
            yield codec, rows, data[:size]
            data = data[size:]

    def encode(self, matrix: Matrix) -> bytes:
        return b"".join(c.encode(matrix.part(rows, matrix.name)) for c, rows in self._parts())

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        whole = torch.empty(shape)
        for codec, rows, part in self._split(data, shape[1]):
            whole[rows] = codec.decode(part, (len(rows), shape[1]))
        return whole

    def rows_of(self, data: bytes, shape: Shape, rows: Tensor) -> bytes:
        codec, own, part = next(each for each in self._split(data, shape[1]) if rows[0] in each[1])
        return codec.rows_of(part, (len(own), shape[1]), torch.searchsorted(own, rows))

    def _size_by_rows(self, shape: Shape) -> int | None:
        return None
