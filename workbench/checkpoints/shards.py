"""Writing safetensors and folders of them a tensor at a time; the library's writer needs all."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint, write_side_files
from workbench.core import display
from workbench.core.errors import InputError, check_choice, check_count
from workbench.core.files import StrPath, atomic_folder, decode_text, json_object
from workbench.core.hub import INDEX
from workbench.core.jobs import run_jobs, threads
from workbench.core.side_files import CONFIG

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CASTS = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class Pending:
    """A tensor whose size is known, and which is made only when its turn comes.

    `make` may yield it in pieces along the first axis, so that the whole is never in memory.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor | Iterable[Tensor]]

    def pieces(self) -> Iterable[Tensor]:
        return [made] if isinstance(made := self.make(), Tensor) else made

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def shard_name(number: int, count: int) -> str:
    return f"model-{number:05}-of-{count:05}.safetensors"


def split_by_size(tensors: Sequence[Pending], shard_bytes: int) -> dict[str, list[Pending]]:
    check_count("shard_bytes", shard_bytes)
    shards: list[list[Pending]] = [[]]
    used = 0
    for tensor in tensors:
        if shards[-1] and used + tensor.nbytes > shard_bytes:
            shards.append([])
            used = 0
        shards[-1].append(tensor)
        used += tensor.nbytes
    return {shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}


def write_tensors(
    file: BinaryIO, tensors: Sequence[Pending], metadata: Mapping[str, str], workers: int = 1
) -> None:
    """Write one safetensors file, making as many tensors ahead as there are `workers`."""
    # Widest first keeps every tensor aligned, as the format allows no padding between them.
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for tensor in tensors:
        if tensor.name in header:
            raise InputError(f"safetensors cannot hold a tensor named {tensor.name}")
        header[tensor.name] = {
            "dtype": DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.nbytes],
        }
        offset += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(struct.pack("<Q", len(encoded)) + encoded)
    with threads(workers) as pool:
        jobs = ((tensor,) for tensor in tensors)
        made = run_jobs(Pending.pieces, jobs, len(tensors), "writing", pool, in_flight=workers + 1)
        for pieces, tensor in zip(made, tensors, strict=True):
            for piece in pieces:
                file.write(_convert(tensor, piece).reshape(-1).view(torch.uint8).numpy().data)
            pieces = piece = ()  # type: ignore[assignment]  # free them before the next is made


def _convert(tensor: Pending, values: Tensor) -> Tensor:
    converted = values.to(tensor.dtype).contiguous()
    narrower_range = tensor.dtype == torch.float16 and values.dtype != torch.float16
    if narrower_range and (converted.isinf() & values.isfinite()).any():
        raise InputError(f"{tensor.name} has values too large for float16; use bfloat16")
    return converted


@dataclass(frozen=True, repr=False)
class Restored(display.Result):
    """A written folder: its decoded `matrices` and `other_tensors`, and what is `missing`."""

    folder: Path
    matrices: int
    other_tensors: int
    shards: int
    nbytes: int
    missing: str

    def _parts(self) -> list[display.Part]:
        return [
            f"{self.folder.name}: {self.matrices:,} rebuilt matrices and {self.other_tensors:,} "
            f"other tensors, {self.nbytes:,} bytes in {self.shards} shard{'s' * (self.shards > 1)}"
        ]


def check_dtype(dtype: str | None) -> torch.dtype | None:
    if dtype is None:
        return None
    check_choice("dtype", dtype, _CASTS)
    return _CASTS[dtype]


def pending_tensors(
    source: Checkpoint, cast: torch.dtype | None, make: Callable[[str, torch.dtype], Tensor]
) -> list[Pending]:
    tensors = []
    for name, stored_as in source.tensors.items():
        own = DTYPES[stored_as.dtype]
        dtype = cast if cast and own.is_floating_point else own
        tensors.append(Pending(name, stored_as.shape, dtype, partial(make, name, dtype)))
    return tensors


def write_folder(
    folder: StrPath,
    plan: Mapping[str, Sequence[Pending]],
    side_files: Mapping[str, bytes],
    dtype: str | None,
    *,
    index: bool = True,
    workers: int = 1,
) -> int:
    """Write the shards and the side files. Returns the bytes written."""
    needed = sum(tensor.nbytes for shard in plan.values() for tensor in shard)
    if dtype and CONFIG in side_files:  # transformers takes its dtype from the config
        config = json_object(decode_text(side_files[CONFIG], CONFIG), CONFIG) | {"dtype": dtype}
        config.pop("torch_dtype", None)
        side_files = {**side_files, CONFIG: json.dumps(config, indent=2).encode()}
    with atomic_folder(folder, needs_bytes=needed) as staging:
        for name, shard in plan.items():
            with (staging / name).open("wb") as file:
                write_tensors(file, shard, {"format": "pt"}, workers)
        if index:
            shard_of = {tensor.name: name for name, shard in plan.items() for tensor in shard}
            listed = {"metadata": {"total_size": needed}, "weight_map": shard_of}
            (staging / INDEX).write_text(json.dumps(listed, indent=2), encoding="utf-8")
        write_side_files(side_files, staging)
        return sum(written.stat().st_size for written in staging.rglob("*") if written.is_file())
