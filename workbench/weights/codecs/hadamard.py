"""A random rotation of the inputs, which spreads each outlier over its whole row."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from workbench.core.errors import check_count
from workbench.weights.codecs.codec import Shape, Wrapper, decode_checked, run_codec
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class Hadamard(Wrapper):
    """Any `base` codec, after random signs and a Hadamard transform along each row.

    This is the incoherence processing of QuIP# (arXiv 2402.04396), on the inputs' side alone. The
    inputs' covariance turns with the weights. The signs come from `seed`, and take no bytes.
    """

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("seed", self.seed, 0)

    @property
    def _step(self) -> str:
        return f"Hadamard (seed {self.seed})" if self.seed else "Hadamard"

    def encode(self, matrix: Matrix) -> bytes:
        signs, inputs = self._signs(matrix.shape), matrix.inputs
        if inputs:
            turned = transform(transform(inputs.covariance * signs).T * signs)
            inputs = replace(inputs, covariance=turned)
        rotated = Matrix(transform(matrix.weight * signs), matrix.name, inputs=inputs)
        return run_codec(rotated, self.base).data

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        return transform(decode_checked(self.base, data, shape)) * self._signs(shape)

    def _size_by_rows(self, shape: Shape) -> int | None:
        return self.base.size_by_rows(shape)

    def _signs(self, shape: Shape) -> Tensor:
        return torch.tensor(np.random.default_rng(self.seed).choice([-1.0, 1.0], shape[1])).float()


def transform(rows: Tensor) -> Tensor:
    """Apply an orthogonal transform to each row. It is its own inverse.

    A width of 2**k · m, with m odd, takes the Kronecker product of Sylvester's Hadamard matrix and
    Hartley's of order m. No entry is over √2 times as large as a true Hadamard matrix's.

    >>> transform(torch.tensor([[0.0, 2.0, 0.0, 0.0]])).tolist()
    [[1.0, -1.0, 1.0, -1.0]]
    """
    count, width = rows.shape
    odd = width // (width & -width)
    # With the rows last, each butterfly below works on long runs of memory.
    waves = torch.fft.fft(rows.T.reshape(-1, odd, count), dim=1)
    values: Tensor = (waves.real - waves.imag).contiguous()
    for level in range((width // odd).bit_length() - 1):
        first, second = values.view(2**level, 2, -1).unbind(1)
        difference = first - second
        first.add_(second)
        second.copy_(difference)
    return values.view(width, count).T.contiguous().div_(width**0.5)
