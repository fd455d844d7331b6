"""A GGUF file as a checkpoint, whose tensors are dequantized on demand."""

from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.shards import DTYPES
from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError
from workbench.core.files import reading
from workbench.ggufio.file import open_gguf

_GGUF_SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "vocab_size": "vocab_size",
}


class GgufCheckpoint(Checkpoint):
    is_gguf = True

    def __init__(self, name: str, path: Path) -> None:
        file = open_gguf(path)
        file.check()
        self.keys, self._stored, self.files = file.keys, file.tensors, file.paths
        tensors = {}
        for key, stored in self._stored.items():
            if stored.nbytes is None:
                raise InputError(
                    f"{name}: {key} has tensor {stored.type}, which `gguf` does not know"
                )
            tensors[key] = TensorInfo(key, stored.shape, stored.type, stored.nbytes)
        architecture = self.keys.get("general.architecture")
        sizes = {
            ours: self.keys.get(f"{architecture}.{key}") for ours, key in _GGUF_SIZE_KEYS.items()
        }
        config = {key: size for key, size in sizes.items() if isinstance(size, int)}
        tied = "token_embd.weight" in tensors and "output.weight" not in tensors
        aliases = {"output.weight": "token_embd.weight"} if tied else {}
        super().__init__(name, tensors, {"architecture": architecture, **config}, aliases)

    def _read(self, name: str, expert: int | None) -> Tensor:
        stored = self._stored[name]
        shape, start, nbytes = stored.shape, stored.start, self.tensors[name].nbytes
        if expert is not None:
            nbytes //= shape[0]
            shape, start = shape[1:], start + expert * nbytes
        with reading(stored.path, start) as reader:
            data = bytearray(reader.take(nbytes, name))
        if stored.type in DTYPES:
            return torch.frombuffer(data, dtype=DTYPES[stored.type]).reshape(shape)
        rows = np.frombuffer(data, np.uint8).reshape(*shape[:-1], -1)
        try:
            with np.errstate(all="ignore"):  # whoever uses the values names a non-finite tensor
                return torch.from_numpy(
                    gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.type])
                )
        except NotImplementedError:
            raise reader.error(f"`gguf` cannot dequantize {name} ({stored.type})") from None
