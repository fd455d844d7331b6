"""Checkpoints to GGUF files that llama.cpp runs."""

from workbench.convert.calibrated import Encoder, compress
from workbench.convert.calibrated_result import CalibratedGguf
from workbench.convert.converting import to_gguf
from workbench.convert.template import negative_exp
from workbench.graph.architectures.glm import indexer_table, split_kv_b
from workbench.graph.origin import rope_permutation

__all__ = [
    "CalibratedGguf",
    "Encoder",
    "compress",
    "indexer_table",
    "negative_exp",
    "rope_permutation",
    "split_kv_b",
    "to_gguf",
]
