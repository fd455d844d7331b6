"""`.genesis` version 4: matrices as int8 low-rank factors. Lossy, and not a whole model."""

from workbench.weights.genesis.compressing import compress
from workbench.weights.genesis.layout import Block, GenesisFile, Header, Record, read, write
from workbench.weights.genesis.restoring import restore
from workbench.weights.restored import Restored

__all__ = [
    "Block",
    "GenesisFile",
    "Header",
    "Record",
    "Restored",
    "compress",
    "read",
    "restore",
    "write",
]
