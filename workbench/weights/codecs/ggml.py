"""llama.cpp's block types, filled by `gguf` or by our own search.

The search rounds groups of columns strongest first. Each group's scale is searched when its turn
comes, on weights that have already moved to make up for the groups before it.
"""

from dataclasses import dataclass, replace
from functools import partial

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.coding.ggml import FORMATS, Bytes, Format
from workbench.coding.ggml_blocks import blocks_of
from workbench.coding.trellis import Floats
from workbench.core.errors import InputError, check_choice, naming
from workbench.weights.calibration.stats import InputStats
from workbench.weights.codecs.codec import Codec, Shape, check_length
from workbench.weights.matrix import Matrix
from workbench.weights.quantize.error_feedback import Feedback, even_blocks

GGML_TYPES = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4")
_METHODS = {
    "weights": "ggml, searched scales",
    "variances": "ggml, weighted by input",
    "covariance": "ggml, with feedback",
}
# Damping hedges against text unlike the calibration's. It adds to each variance a share of itself
# and of the median one, and more of both where the tokens are few beside the inputs.
_OWN_DAMPING, _MEDIAN_DAMPING, _FEW_TOKENS_DAMPING = 0.005, 0.2, 0.3
_LEAST_MEDIAN = 1e-3  # of the mean, for inputs that are mostly dead
_ROWS_FOR_ORDER, _ENTRIES_AT_ONCE = 256, 2**21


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

    def rows_of(self, data: bytes, shape: Shape, rows: Tensor) -> bytes:
        """Return the blocks of some rows of a coded matrix."""
        return bytes(np.frombuffer(data, np.uint8).reshape(shape[0], -1)[rows.numpy()])

    def _size_by_rows(self, shape: Shape) -> int | None:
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
    """The blocks of a calibrated GGUF file, such as Q4_K or IQ2_XS. Any llama.cpp reads them.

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
            return _blocks(
                matrix.weight, matrix.factored((self.using, format.group), factor), format
            )


def group_feedback(weight: Tensor, inputs: InputStats | None, group: int) -> Feedback:
    """Order and factor the inputs, keeping together each `group` that shares a scale.

    Those with strong inputs and large steps go first, while most is left to make up for them.
    """
    blocks = even_blocks(weight.shape[1], group)
    if inputs is None or inputs.is_empty:
        return replace(Feedback.none(np.ones(weight.shape[1], np.float32)), blocks=blocks)
    variances = inputs.covariance.diagonal()
    strengths = variances.sqrt().reshape(-1, group).numpy()
    some_rows = weight[:: len(weight) // _ROWS_FOR_ORDER + 1].unflatten(1, (-1, group))
    steps = some_rows.abs().amax(2).square().mean(0).numpy()
    groups = (-steps * strengths.mean(1)).argsort(stable=True)
    order = groups[:, None] * group + (-strengths[groups]).argsort(stable=True)
    few = _FEW_TOKENS_DAMPING * len(variances) / max(inputs.tokens, 1)
    median = max(float(variances.median() / variances.mean()), _LEAST_MEDIAN)
    return Feedback.of(
        inputs,
        blocks,
        own=_OWN_DAMPING + few,
        mean=(_MEDIAN_DAMPING + few) * median,
        order=order.ravel(),
    )


def _blocks(weight: Tensor, feedback: Feedback, format: Format) -> bytes:
    """Return the blocks of an [outputs, inputs] matrix, given its `group_feedback`."""
    parts = weight.split(max(256, _ENTRIES_AT_ONCE // weight.shape[1]))
    return b"".join(_round_rows(part, feedback, format).tobytes() for part in parts)


def _round_rows(weight: Tensor, feedback: Feedback, format: Format) -> Bytes:
    columns = weight.T.contiguous().numpy()
    blocks, alone = blocks_of(format, columns), np.eye(format.group, dtype=np.float32)

    def round_group(group: slice, wanted: Floats) -> Floats:
        lower = alone if feedback.weights is None else feedback.weights[group, group]
        return blocks.round(feedback.order[group], wanted, lower)

    feedback.quantize(columns[feedback.order], round_group)
    return blocks.pack()
