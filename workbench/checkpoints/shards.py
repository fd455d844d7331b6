"""Writing safetensors shards with one tensor in memory; the library's writer needs them all."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_count
from workbench.core.hub import INDEX
from workbench.core.jobs import run_jobs, threads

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


def write_index(folder: Path, shards: Mapping[str, Sequence[Pending]]) -> None:
    index = {
        "metadata": {"total_size": sum(t.nbytes for shard in shards.values() for t in shard)},
        "weight_map": {t.name: file for file, shard in shards.items() for t in shard},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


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
