"""A codec for each part of a fused matrix."""

import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.checkpoints.fused import PARTS, part_rows
from workbench.core.errors import InputError
from workbench.weights.codecs.codec import Codec, Shape, decode_checked, run_codec
from workbench.weights.codecs.packing import Unpacker, raw
from workbench.weights.matrix import Matrix

_EXACT = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Fused(Codec):
    """What a recipe makes of lines that name parts. Each part's bytes follow their count.

    A part with no codec keeps its values, in the narrowest type that holds them.
    """

    query: Codec | None
    key: Codec | None
    value: Codec | None
    split: tuple[int, ...]

    @property
    def _parts(self) -> tuple[Codec | None, ...]:
        return self.query, self.key, self.value

    @property
    def method(self) -> str:
        return "by part"

    @property
    def setting(self) -> str:
        return "; ".join(f"{n}: {c.label}" for n, c in zip(PARTS, self._parts, strict=True) if c)

    @property
    def uses_inputs(self) -> bool:
        return any(codec.uses_inputs for codec in self._parts if codec)

    def _rows(self, outputs: int) -> list[Tensor]:
        if len(self.split) != len(PARTS) or min(self.split) < 1 or outputs % sum(self.split):
            raise InputError(f"{outputs} rows do not split into runs of {self.split}")
        return part_rows(self.split, outputs)

    def encode(self, matrix: Matrix) -> bytes:
        data = b""
        for codec, rows in zip(self._parts, self._rows(matrix.shape[0]), strict=True):
            part = matrix.part(rows, matrix.name)
            coded = run_codec(part, codec).data if codec else _exactly(part.weight)
            data += struct.pack("<Q", len(coded)) + coded
        return data

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        fields, whole = Unpacker(data), torch.empty(shape)
        for codec, rows in zip(self._parts, self._rows(shape[0]), strict=True):
            coded = fields.take(int(fields.raw(torch.int64, 1)), "this shape")
            size = len(rows), shape[1]
            if codec:
                whole[rows] = decode_checked(codec, bytes(coded), size)
            else:
                whole[rows] = Unpacker(coded[1:]).raw(_EXACT[coded[0]], *size).float()
        return whole


def _exactly(values: Tensor) -> bytes:
    kind = next(n for n, type in enumerate(_EXACT) if torch.equal(values.to(type).float(), values))
    return bytes([kind]) + raw(values.to(_EXACT[kind]))
