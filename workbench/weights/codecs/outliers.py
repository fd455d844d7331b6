"""A few of the largest weights kept apart, so that they do not stretch the others' grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.weights.codecs.codec import Shape, Wrapper, decode_checked, run_codec
from workbench.weights.codecs.packing import Unpacker, raw
from workbench.weights.matrix import Matrix


@dataclass(frozen=True)
class KeptOutliers(Wrapper):
    """The largest `share` of the weights as bfloat16, plus any `base` codec of the rest.

    This is SqueezeLLM's dense-and-sparse decomposition (arXiv 2306.07629). Each outlier also takes
    a 16-bit column, and each row a 16-bit count; 32 bits if a row is too long for that.
    """

    share: float = 0.005

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.share, int | float) and 0 <= self.share < 1):
            raise InputError(f"share must be at least 0 and below 1; got {self.share!r}")

    @property
    def _step(self) -> str:
        return f"{100 * self.share:g} % outliers"

    def encode(self, matrix: Matrix) -> bytes:
        weights, (outputs, inputs) = matrix.weight.flatten(), matrix.shape
        places = weights.abs().topk(round(self.share * len(weights))).indices.sort().values
        dense = weights.index_fill(0, places, 0).reshape(matrix.shape)
        trip = run_codec(Matrix(dense, matrix.name, inputs=matrix.inputs), self.base)
        index = _index_type(inputs)
        counts = (places // inputs).bincount(minlength=outputs)
        sparse = (counts.to(index), (places % inputs).to(index), weights[places].bfloat16())
        return b"".join([*map(raw, sparse), trip.data])

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        fields, index = Unpacker(data), _index_type(shape[1])
        rows = torch.repeat_interleave(fields.raw(index, shape[0]).long())
        columns = fields.raw(index, len(rows)).long()
        values = fields.raw(torch.bfloat16, len(rows)).float()
        dense = decode_checked(self.base, fields.rest(), shape)
        return dense.index_put((rows, columns), values, accumulate=True)


def _index_type(inputs: int) -> torch.dtype:
    return torch.uint16 if inputs < 2**16 else torch.uint32
