"""Checkpoints to GGUF files that llama.cpp runs."""

from workbench.checkpoints.rows import negative_exp, rope_permutation
from workbench.convert.calibrated import CalibratedGguf, Encoder, compress
from workbench.convert.converting import to_gguf
from workbench.families.glm import indexer_table, split_kv_b
