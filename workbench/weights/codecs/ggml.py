"""llama.cpp's block types, filled by our own search."""

from dataclasses import dataclass, replace

import gguf
import numpy as np

from workbench.coding.ggml_formats import FORMATS
from workbench.coding.trellis import Floats
from workbench.core.errors import InputError, check_choice, naming
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.ggml import encode

_METHODS = {
    "weights": "ggml, searched scales",
    "variances": "ggml, weighted by input",
    "covariance": "ggml, with feedback",
}


@dataclass(frozen=True)
class SearchedGgml(Codec):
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
    def setting(self) -> str:
        return self.type

    @property
    def uses_inputs(self) -> bool:
        return self.using != "weights"

    def encode(self, matrix: Matrix) -> bytes:
        format, width = FORMATS[self.type], matrix.shape[1]
        inputs = matrix.require_inputs() if self.uses_inputs else None
        if inputs and self.using == "variances":
            inputs = replace(inputs, covariance=inputs.covariance.diagonal().diag())
        with naming(matrix.name):
            if width % format.block:
                raise InputError(
                    f"{self.type} needs rows that are a multiple of {format.block} long, "
                    f"not {width}"
                )
            return encode(matrix.weight, inputs, format)

    def decode(self, data: bytes, shape: Shape) -> Floats:
        kind = FORMATS[self.type].kind
        rows, row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
        check_length(self, data, rows * row_bytes)
        return gguf.dequantize(np.frombuffer(data, np.uint8).reshape(rows, row_bytes), kind)
