"""`.wbk` version 1: a whole model in a chosen size, for storing and sending."""

from workbench.weights.wbk.compressing import Encoder, compress
from workbench.weights.wbk.reading import WbkFile, read, restore

__all__ = ["Encoder", "WbkFile", "compress", "read", "restore"]
