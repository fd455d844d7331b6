"""Checkpoints on disk, read one tensor at a time. Knows nothing of the forward pass."""

import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.errors import InputError
from workbench.files import StrPath, read_json_object, read_text, reading
from workbench.ggufio.file import Keys, open_gguf
from workbench.hub import display_name, locate
from workbench.models.naming import kind_of
from workbench.models.shards import DTYPES, INDEX
from workbench.models.tensors import TensorInfo, TensorSource

_SIDE_FILES = (
    "config.json",
    "*_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.model",
    "chat_template.*",
)
_GGUF_SIZE_KEYS = {
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "vocab_size": "vocab_size",
}


class Checkpoint(TensorSource):
    """Weights on disk. `files` are its weight files; `folder` holds its config and tokenizer."""

    files: list[Path]
    keys = Keys({})  # a GGUF file's, for the package's own use

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    @property
    def is_gguf(self) -> bool:
        return isinstance(self, _GgufCheckpoint)

    @property
    def is_step35(self) -> bool:
        return (
            self.config.get("model_type") == "step3p5"
            or self.config.get("architecture") == "step35"
        )

    def copy_side_files(self, folder: Path) -> None:
        """Copy the config and tokenizer, without the BOM that transformers would choke on."""
        for source in {path for pattern in _SIDE_FILES for path in self.folder.glob(pattern)}:
            if source.suffix == ".model":
                shutil.copyfile(source, folder / source.name)
            else:
                (folder / source.name).write_bytes(read_text(source).encode())


def open_checkpoint(source: StrPath | Checkpoint) -> Checkpoint:
    """Open a hub id, a folder, or a .safetensors, .gguf or .wbk file, to read on demand."""
    if isinstance(source, Checkpoint):
        return source
    path, name = locate(source), display_name(source)
    if path.is_dir():
        return _open_folder(name, path)
    if path.suffix.lower() == ".gguf":
        return _GgufCheckpoint(name, path)
    if path.suffix.lower() == ".safetensors":
        return _SafetensorsCheckpoint(name, [path])
    if path.suffix.lower() == ".wbk":
        from workbench.weights.wbk import WbkFile  # built on this module, so imported late

        return WbkFile(path, name)
    if path.suffix.lower() == ".genesis":
        raise InputError(f"{name}: a .genesis file is not a whole model; restore it with a base")
    raise InputError(f"{name}: not a .safetensors, .gguf or .wbk file (pickles are never loaded)")


def _open_folder(name: str, folder: Path) -> Checkpoint:
    # The same order of preference as transformers, so that both see the same weights.
    if (folder / "model.safetensors").exists():
        return _SafetensorsCheckpoint(name, [folder / "model.safetensors"])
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
    return _SafetensorsCheckpoint(name, files)


def read_index(folder: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shard_of = read_json_object(folder / INDEX).get("weight_map")
    if not isinstance(shard_of, dict) or not shard_of:
        raise InputError(f"{folder / INDEX}: has no weight_map")
    for shard in shard_of.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise InputError(f"{folder / INDEX}: {shard!r} is not a file name in this folder")
    return shard_of


def open_shards(name: str, folder: Path, shard_of: Mapping[str, str]) -> Checkpoint:
    """The shards that hold these tensors; others may be absent."""
    for shard in shard_of.values():
        if not (folder / shard).is_file():
            raise InputError(f"{name}: shard {shard} is missing")
    checkpoint = _SafetensorsCheckpoint(name, [folder / s for s in sorted(set(shard_of.values()))])
    for tensor, shard in shard_of.items():
        if tensor not in checkpoint.tensors and tensor not in checkpoint.aliases:
            raise InputError(f"{name}: the index lists {tensor}, but {shard} does not hold it")
    return checkpoint


class _SafetensorsCheckpoint(Checkpoint):
    def __init__(self, name: str, files: list[Path]) -> None:
        self.files = files
        config_path = self.folder / "config.json"
        config = read_json_object(config_path) if config_path.exists() else {}
        if "quantization_config" in config:
            method = re.search(r"quant_method': '(\w+)", str(config["quantization_config"]))
            kind = f" ({method[1].upper()})" if method else ""
            raise InputError(f"{name}: is already quantized{kind}; open the unquantized checkpoint")
        self._file_of: dict[str, Path] = {}
        tensors = {}
        for path in files:
            for info in _list_tensors(path):
                if info.name in tensors:
                    other = self._file_of[info.name].name
                    raise InputError(f"{name}: {info.name} is in both {other} and {path.name}")
                tensors[info.name], self._file_of[info.name] = info, path
        aliases = self._find_tie(tensors, config)
        kept = {key: info for key, info in tensors.items() if key not in aliases}
        super().__init__(name, kept, config, aliases)

    def _find_tie(
        self, tensors: Mapping[str, TensorInfo], config: Mapping[str, Any]
    ) -> dict[str, str]:
        """A tied embedding may be stored under either name, or under both."""
        if not config or not config.get("tie_word_embeddings", True):
            return {}
        matrices = [name for name, info in tensors.items() if len(info.shape) == 2]
        head = next((name for name in matrices if kind_of(name) == "head"), None)
        embeddings = [n for n in matrices if kind_of(n) == "embedding" and "pos" not in n]
        embedding = next((name for name in embeddings if "wpe" not in name), None)
        if head and embedding:
            same = torch.equal(self._read(head, None), self._read(embedding, None))
            return {head: embedding} if same else {}
        if head:
            gpt2 = config.get("model_type") == "gpt2"
            return {"transformer.wte.weight" if gpt2 else "model.embed_tokens.weight": head}
        return {"lm_head.weight": embedding} if embedding else {}

    def _read(self, name: str, expert: int | None) -> Tensor:
        # Opened afresh each time: pages of a file left mapped would pile up in memory.
        with _open_safetensors(self._file_of[name]) as file:
            tensor: Tensor = file.get_tensor(name)
            return (tensor if expert is None else tensor[expert]).clone()


def _open_safetensors(path: Path) -> safe_open:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path}: cut short, corrupt or not safetensors: {error}") from None


def _list_tensors(path: Path) -> list[TensorInfo]:
    infos = []
    with _open_safetensors(path) as file:
        for name in sorted(file.keys()):
            view = file.get_slice(name)
            shape, dtype = tuple(view.get_shape()), view.get_dtype()
            if dtype not in DTYPES:
                dtype += " (FP8)" * dtype.startswith("F8")
                raise InputError(f"{path}: {name} has dtype {dtype}, which is not supported")
            infos.append(TensorInfo(name, shape, dtype, math.prod(shape) * DTYPES[dtype].itemsize))
    return infos


class _GgufCheckpoint(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        file = open_gguf(path)
        file.check()
        self.keys, self._stored, self.files = file.keys, file._tensors, file.paths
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
