"""llama.cpp's block types, filled by `gguf` or by our own search."""

from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.coding.ggml import FORMATS
from workbench.core.errors import InputError, check_choice, naming
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.ggml import encode, group_feedback

GGML_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")
_METHODS = {
    "weights": "ggml, searched scales",
    "variances": "ggml, weighted by input",
    "covariance": "ggml, with feedback",
}


class GgmlBlocks(Codec):
    """A codec whose bytes are blocks of the ggml `type`, as a GGUF file holds them."""

    type: str

    @property
    def setting(self) -> str:
        return self.type

    @property
    def _kind(self) -> gguf.GGMLQuantizationType:
        return gguf.GGMLQuantizationType[self.type]

    def check_width(self, name: str, width: int) -> None:
        """Refuse a matrix whose rows are not whole blocks."""
        if width % (block := gguf.GGML_QUANT_SIZES[self._kind][0]):
            raise InputError(
                f"{name}: {self.type} needs rows that are a multiple of {block} long, not {width}"
            )

    def decode(self, data: bytes, shape: Shape) -> Tensor:
        rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, self._kind)
        check_length(self, data, rows * row_bytes)
        with np.errstate(all="ignore"):
            blocks = np.frombuffer(data, np.uint8).reshape(rows, row_bytes)
            return torch.from_numpy(gguf.dequantize(blocks, self._kind))

    def _size_by_rows(self, shape: Shape) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self._kind]
        return shape[0] * shape[1] // block * block_bytes


@dataclass(frozen=True)
class Ggml(GgmlBlocks):
    """One of llama.cpp's block formats, such as Q4_0, Q8_0 or MXFP4, through `gguf`."""

    type: str = "Q4_0"
    method = "llama.cpp formats"

    def __post_init__(self) -> None:
        check_choice("type", self.type, GGML_TYPES)

    def encode(self, matrix: Matrix) -> bytes:
        self.check_width(matrix.name, matrix.shape[1])
        with np.errstate(all="ignore"):  # an overflow is named when the result is checked
            return gguf.quantize(matrix.weight.numpy(), self._kind).tobytes()


@dataclass(frozen=True)
class SearchedGgml(GgmlBlocks):
    """The blocks of a calibrated GGUF file, such as Q4_K or IQ4_XS. Any llama.cpp reads them.

    What the search is `using`: the inputs' "covariance", with error feedback; only their
    "variances", as an imatrix does; or the "weights" alone.
    """

    type: str = "Q4_K"
    using: str = "covariance"

    def __post_init__(self) -> None:
        check_choice("type", self.type, FORMATS)
        check_choice("using", self.using, _METHODS)

    @property
    def method(self) -> str:
        return _METHODS[self.using]

    @property
    def uses_inputs(self) -> bool:
        return self.using != "weights"

    def encode(self, matrix: Matrix) -> bytes:
        inputs = matrix.require_inputs() if self.uses_inputs else None
        if inputs and self.using == "variances":
            inputs = replace(inputs, covariance=inputs.covariance.diagonal().diag())
        self.check_width(matrix.name, matrix.shape[1])
        with naming(matrix.name):
            format = FORMATS[self.type]
            factor = partial(group_feedback, matrix.weight, inputs, format.group)
            return encode(
                matrix.weight, matrix.factored((self.using, format.group), factor), format
            )
