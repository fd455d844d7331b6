"""Writing a checkpoint folder from a compressed file, one tensor at a time."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from workbench.checkpoints import shards
from workbench.checkpoints.checkpoint import Checkpoint, write_side_files
from workbench.checkpoints.shards import Pending
from workbench.core import display
from workbench.core.errors import check_choice
from workbench.core.files import StrPath, atomic_folder, decode_text, json_object
from workbench.core.side_files import CONFIG

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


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
    check_choice("dtype", dtype, DTYPES)
    return DTYPES[dtype]


def pending_tensors(
    source: Checkpoint, cast: torch.dtype | None, make: Callable[[str, torch.dtype], Tensor]
) -> list[Pending]:
    tensors = []
    for name, stored_as in source.tensors.items():
        own = shards.DTYPES[stored_as.dtype]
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
                shards.write_tensors(file, shard, {"format": "pt"}, workers)
        if index:
            shards.write_index(staging, plan)
        write_side_files(side_files, staging)
        return sum(written.stat().st_size for written in staging.rglob("*") if written.is_file())
