"""Wrappers for activations and the cache, whose rows are tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_count
from workbench.weights.codecs.codec import Shape, Wrapper, decode_checked, run_codec
from workbench.weights.codecs.packing import Unpacker, raw
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class ByChannel(Wrapper):
    """Any `base` codec along the tokens, so that each channel has scales of its own.

    With `MinMax`, this is KIVI's rounding of keys (arXiv 2402.02750).
    """

    _step = "by channel"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base.uses_inputs:
            raise InputError(f"{self.base.method} is fitted to inputs, so it cannot go by channel")

    def encode(self, matrix: Matrix) -> bytes:
        return run_codec(Matrix(matrix.weight.T, matrix.name), self.base).data

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return decode_checked(self.base, data, (shape[1], shape[0])).T


@dataclass(frozen=True)
class KeptFirst(Wrapper):
    """The first `tokens` of each window exactly, as float32, and any `base` codec of the rest."""

    tokens: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("tokens", self.tokens)

    @property
    def _step(self) -> str:
        return f"first {self.tokens} exact"

    def encode(self, matrix: Matrix) -> bytes:
        rest = torch.arange(matrix.shape[0])[self.tokens :]
        coded = run_codec(matrix.part(rest, matrix.name), self.base).data if len(rest) else b""
        return raw(matrix.weight[: self.tokens]) + coded

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        fields, (rows, width) = Unpacker(data), shape
        first = fields.raw(torch.float32, min(self.tokens, rows), width)
        if rows <= self.tokens:
            return first
        rest = decode_checked(self.base, fields.rest(), (rows - self.tokens, width))
        return torch.cat([first, rest])
