"""`.genesis` version 4: matrices as int8 low-rank factors. Lossy, and not a whole model."""

from workbench.checkpoints.genesis import Block, GenesisFile, Header, Record, read, write
from workbench.checkpoints.shards import Restored
from workbench.weights.genesis.decoder import restore
from workbench.weights.genesis.encoder import compress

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
