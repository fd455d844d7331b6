"""Open what the user named as a checkpoint. Safetensors and GGUF files are read here."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint, embedding_and_head, with_true_tie
from workbench.checkpoints.shards import DTYPES
from workbench.checkpoints.tensors import TensorInfo, check_finite
from workbench.checkpoints.wbk import WbkFile
from workbench.core.errors import InputError
from workbench.core.files import StrPath, read_json_object, reading
from workbench.core.hub import ADAPTER, INDEX, display_name, locate_model, read_index
from workbench.ggufio.file import open_gguf
from workbench.ggufio.header import MAGIC

Check = Callable[[str, Mapping[str, Any], int], object]
_GGUF_SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "vocab_size": "vocab_size",
}


def open_checkpoint(source: StrPath | Checkpoint, *, check: Check | None = None) -> Checkpoint:
    """Open a hub id, a folder, or a .safetensors, .gguf or .wbk file, to read on demand.

    Before the hub's weights are fetched, `check` gets the name, the config and the bytes to come.
    """
    if isinstance(source, Checkpoint):
        return source
    name = display_name(source)

    def before_weights(folder: Path, download: int) -> None:
        config = read_config(name, folder)
        if check:
            check(name, config, download)

    path = locate_model(source, before_weights)
    if path.is_dir():
        return open_folder(name, path)
    with reading(path) as reader:
        is_gguf = reader.file.read(len(MAGIC)) == MAGIC  # Ollama's blobs have no ending
    if is_gguf or path.suffix.lower() == ".gguf":
        return GgufCheckpoint(name, path)
    if path.suffix.lower() == ".safetensors":
        return SafetensorsCheckpoint(name, [path])
    if path.suffix.lower() == ".wbk":
        return WbkFile(path, name)
    if path.suffix.lower() == ".genesis":
        raise InputError(f"{name}: a .genesis file is not a whole model; restore it with a base")
    raise InputError(f"{name}: not a .safetensors, .gguf or .wbk file (pickles are never loaded)")


def open_folder(name: str, folder: Path) -> Checkpoint:
    read_config(name, folder)
    # The same order of preference as transformers, so that both see the same weights.
    if (folder / "model.safetensors").exists():
        return SafetensorsCheckpoint(name, [folder / "model.safetensors"])
    if (folder / INDEX).exists():
        return open_shards(name, folder, read_index(folder))
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not files:
        raise InputError(
            f"{name}: no .safetensors file here (name a .gguf itself; pickles are never loaded)"
        )
    present = {path.name for path in files}
    if shard := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.safetensors", files[0].name):
        for number in range(1, int(shard[2]) + 1):
            if (expected := f"{shard[1]}-{number:05}-of-{shard[2]}.safetensors") not in present:
                raise InputError(f"{name}: shard {expected} is missing")
    return SafetensorsCheckpoint(name, files)


def open_shards(name: str, folder: Path, shard_of: Mapping[str, str]) -> Checkpoint:
    """Open the shards that hold these tensors; others may be absent."""
    for shard in shard_of.values():
        if not (folder / shard).is_file():
            raise InputError(f"{name}: shard {shard} is missing")
    checkpoint = SafetensorsCheckpoint(name, [folder / s for s in sorted(set(shard_of.values()))])
    for tensor, shard in shard_of.items():
        if tensor not in checkpoint.tensors and tensor not in checkpoint.aliases:
            raise InputError(f"{name}: the index lists {tensor}, but {shard} does not hold it")
    return checkpoint


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """Read a folder's config.json, if any. Refuse an adapter or a quantized checkpoint."""
    path = folder / "config.json"
    if (folder / ADAPTER).exists() and not path.exists():
        raise InputError(
            f"{name}: is an adapter, not a whole model; merge it into its base first, as with "
            "PEFT's merge_and_unload"
        )
    config = read_json_object(path) if path.exists() else {}
    if (quantization := config.get("quantization_config")) is not None:
        method = re.search(r"quant_method': '(\w+)", str(quantization))
        kind = f" ({method[1].upper()})" if method else ""
        raise InputError(f"{name}: is already quantized{kind}; open the unquantized checkpoint")
    return config


class SafetensorsCheckpoint(Checkpoint):
    reads_rows = True

    def __init__(self, name: str, files: list[Path]) -> None:
        self.files = files
        config = read_config(name, self.folder)
        self._stored: dict[str, tuple[TensorInfo, Path, int]] = {}
        for path in files:
            for info, start in _list_tensors(path):
                if info.name in self._stored:
                    other = self._stored[info.name][1].name
                    raise InputError(f"{name}: {info.name} is in both {other} and {path.name}")
                self._stored[info.name] = info, path, start
        tensors = {key: info for key, (info, *_) in self._stored.items()}
        aliases = self._find_tie(tensors, config)
        kept = {key: info for key, info in tensors.items() if key not in aliases}
        super().__init__(name, kept, with_true_tie(config, kept), aliases)

    def _find_tie(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
    ) -> dict[str, str]:
        """Return a tied embedding's alias. It may be stored under either name, or both."""
        if not config or not config.get("tie_word_embeddings", True):
            return {}
        embedding, head = embedding_and_head(tensors)
        if head and embedding:
            same = torch.equal(self._read(head, None), self._read(embedding, None))
            return {head: embedding} if same else {}
        if head:
            gpt2 = config.get("model_type") == "gpt2"
            return {"transformer.wte.weight" if gpt2 else "model.embed_tokens.weight": head}
        return {"lm_head.weight": embedding} if embedding else {}

    def _read(self, name: str, expert: int | None) -> Tensor:
        # Not through `safe_open`: mapped, its pages pile up in memory, and with pread it reads a
        # whole stack for one expert.
        info, path, start = self._stored[name]
        tensor = torch.empty(info.shape[expert is not None :], dtype=DTYPES[info.dtype])
        with reading(path, start + (expert or 0) * tensor.nbytes) as reader:
            reader.require(tensor.nbytes, name)
            reader.file.readinto(tensor.view(-1).view(torch.uint8).numpy())  # type: ignore[attr-defined]
        return tensor

    def rows(self, name: str, wanted: Tensor) -> Tensor:
        info = self.matrices[name]
        if info.transposed or len(wanted) == info.shape[0]:
            return super().rows(name, wanted)
        stored, path, start = self._stored[info.tensor]
        start += (info.expert or 0) * info.nbytes
        shape = info.shape[0], info.nbytes // info.shape[0]
        data = np.memmap(path, np.uint8, "r", start, shape)[wanted.numpy()]
        values = torch.from_numpy(data).view(DTYPES[stored.dtype]).float()
        check_finite(values, f"{self.name}: {name}")
        return values


def _list_tensors(path: Path) -> list[tuple[TensorInfo, int]]:
    """List a file's tensors, each with the offset of its bytes."""
    with reading(path) as reader:
        try:
            safe_open(path, "np")  # checks that the header is sound, and covers the file exactly
        except (SafetensorError, OSError) as error:
            raise reader.error(f"cut short, corrupt or not safetensors: {error}") from None
        header = json.loads(reader.take(reader.unpack("<Q", "the header")[0], "the header"))
        data, found = reader.position, []
    for name in sorted(header.keys() - {"__metadata__"}):
        dtype, (start, stop) = header[name]["dtype"], header[name]["data_offsets"]
        if dtype not in DTYPES:
            dtype += " (FP8)" * dtype.startswith("F8")
            raise InputError(f"{path}: {name} has dtype {dtype}, which is not supported")
        found.append(
            (TensorInfo(name, tuple(header[name]["shape"]), dtype, stop - start), data + start)
        )
    return found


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
