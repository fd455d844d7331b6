"""Which codecs treat each row apart, so that a sample of rows tells their error."""

from typing import Any

import gguf

from workbench.weights.codecs.awq import Awq
from workbench.weights.codecs.codec import Codec, Shape
from workbench.weights.codecs.fp8 import Fp8
from workbench.weights.codecs.ggml import SearchedGgml
from workbench.weights.codecs.gptq import Gptq
from workbench.weights.codecs.hadamard import Hadamard
from workbench.weights.codecs.nf4 import Nf4
from workbench.weights.codecs.nvfp4 import Nvfp4
from workbench.weights.codecs.rounding import Ggml, Rounding


def size_by_rows(codec: Codec, shape: Shape) -> int | None:
    """The whole matrix's bytes; None if it must be encoded whole. A subclass may do anything."""
    kind: type = type(codec)
    ours: Any = codec
    if kind in (Rounding, Gptq, Nf4, Fp8, Nvfp4) and getattr(codec, "group", 0) != "tensor":
        return int(ours.size(shape))
    if kind in (Ggml, SearchedGgml):
        block, block_bytes = block_of(ours)
        return shape[0] * shape[1] // block * block_bytes
    if kind in (Hadamard, Awq) and (base := size_by_rows(ours.base, shape)):
        return base + 2 * shape[1] * (kind is Awq)
    return None


def block_of(codec: Ggml | SearchedGgml) -> tuple[int, int]:
    """Its weights and its bytes."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[codec.type]]
