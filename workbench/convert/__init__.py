"""Checkpoints to GGUF files that llama.cpp runs."""

from workbench.convert.calibrated import Encoder, compress
from workbench.convert.calibrated_result import CalibratedGguf
from workbench.convert.converting import to_gguf
from workbench.convert.transforms import (
    alternating_rows,
    contiguous_rows,
    negative_exp,
    split_kv_b,
)
from workbench.graph.architectures.glm import indexer_table
from workbench.graph.origin import rope_permutation

__all__ = [
    "CalibratedGguf",
    "Encoder",
    "alternating_rows",
    "compress",
    "contiguous_rows",
    "indexer_table",
    "negative_exp",
    "rope_permutation",
    "split_kv_b",
    "to_gguf",
]
