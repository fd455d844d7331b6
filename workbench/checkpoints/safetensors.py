"""A safetensors file, or a folder of shards, as a checkpoint."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.names import kind_of
from workbench.checkpoints.shards import DTYPES, INDEX
from workbench.checkpoints.tensors import TensorInfo
from workbench.core.errors import InputError
from workbench.core.files import read_json_object


def open_folder(name: str, folder: Path) -> Checkpoint:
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
    checkpoint = SafetensorsCheckpoint(name, [folder / s for s in sorted(set(shard_of.values()))])
    for tensor, shard in shard_of.items():
        if tensor not in checkpoint.tensors and tensor not in checkpoint.aliases:
            raise InputError(f"{name}: the index lists {tensor}, but {shard} does not hold it")
    return checkpoint


class SafetensorsCheckpoint(Checkpoint):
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
