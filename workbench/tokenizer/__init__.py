"""Tokenizers in small capsules that give every file back, and the original scheme's levels."""

from workbench.tokenizer import levels
from workbench.tokenizer.capsule import Capsule, level_table, merge_table, pack, unpack
from workbench.tokenizer.source import Files, read_files
