"""A `.wbk` file as a checkpoint, whose tensors are decoded on demand."""

import math
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from workbench import tokenizer
from workbench.checkpoints import shards, wbk_layout
from workbench.checkpoints.checkpoint import Checkpoint, with_true_tie
from workbench.checkpoints.names import layer_and_role, natural_order
from workbench.checkpoints.shards import (
    DTYPES,
    Restored,
    check_dtype,
    pending_tensors,
    write_folder,
)
from workbench.checkpoints.tensors import TensorInfo, TensorSource, check_finite
from workbench.checkpoints.wbk_layout import Piece, Place
from workbench.core import display, memory
from workbench.core.errors import InputError, naming
from workbench.core.files import StrPath, as_path, atomic_file, json_object, reading, strip_bom
from workbench.core.side_files import CONFIG
from workbench.tokenizer.source import Files

# Per value of a matrix: its levels and their float32 values; and with the copies that are written.
_DECODING_BYTES, _WORKING_BYTES = 6, 12
_BYTES_PER_SCALE = 32  # of each row and column
_ALWAYS_FITS = 100_000_000  # bytes; below this, the free memory is not looked up


class WbkFile(display.Result, Checkpoint):
    """A checkpoint like any other, but `nbytes` and `bits_per_weight` are of the whole file."""

    calibrated_on = ""  # known only to whoever wrote the file, since it names their texts

    def __init__(self, path: StrPath, name: str | None = None) -> None:
        self.path, name = as_path(path).absolute(), name or Path(path).name
        self.files = [self.path]
        with reading(path) as reader, naming(path):
            self.manifest, self._places = wbk_layout.scan(reader)
            self._start, self._size = reader.position, reader.size
            config = json_object(strip_bom(self.manifest.configs.get(CONFIG, "{}")), "its config")
        self.entries = {entry.name: entry for entry in self.manifest.entries}
        tensors = {n: TensorInfo(n, e.shape, e.dtype, e.nbytes) for n, e in self.entries.items()}
        super().__init__(name, tensors, with_true_tie(config, tensors), self.manifest.aliases)

    @property
    def folder(self) -> Path:
        return Path(self._unpacked.name)

    @cached_property
    def _unpacked(self) -> "tempfile.TemporaryDirectory[str]":
        capsule, configs = self.manifest.tokenizer, self.manifest.configs
        with naming(self.name):
            texts = {name: text.encode() for name, text in configs.items()}
            files = Files({**(tokenizer.unpack(capsule) if capsule else {}), **texts})
        folder = tempfile.TemporaryDirectory()
        files.save(folder.name)
        return folder

    def side_files(self) -> dict[str, bytes]:
        """Return every file that it holds beside the weights, by name."""
        paths = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return {path.relative_to(self.folder).as_posix(): path.read_bytes() for path in paths}

    def _piece(self, place: Place) -> Piece:
        start, listing = place
        with reading(self.path, self._start + start) as reader:
            piece = Piece(tuple(reader.take(n, "a tensor") for n in listing.sizes), listing.ranks)
        if piece.listing != listing:
            raise InputError("corrupt: it fails its checksum")
        return piece

    def pieces(self) -> dict[str, list[Piece]]:
        with naming(self.name):
            return {name: list(map(self._piece, places)) for name, places in self._places.items()}

    def _read(self, name: str, expert: int | None) -> Tensor:
        entry, places = self.entries[name], self._places[name]
        with naming(f"{self.name}: {name}"):
            whole = entry.nbytes if expert is None or entry.coding == "exact" else 0
            sides = entry.shape[-2:]
            needed = whole + _DECODING_BYTES * math.prod(sides) + _BYTES_PER_SCALE * sum(sides)
            if needed > _ALWAYS_FITS and needed > (free := memory.free()):
                raise InputError(
                    f"its shape {entry.shape} is too large for the {memory.gigabytes(free)} of "
                    "memory that is free"
                )
            if entry.coding == "exact":
                tensor = wbk_layout.unpack_exact(self._piece(places[0]).parts[0], entry)
                return tensor if expert is None else tensor[expert]
            wanted = places if expert is None else [places[expert]]
            stack = torch.empty(len(wanted), *entry.shape[-2:], dtype=DTYPES[entry.dtype])
            for place, slot in zip(wanted, stack, strict=True):
                matrix = self._piece(place).matrix(entry.matrix_shape)
                check_finite(matrix, "it")
                if stack.dtype == torch.float16:  # rounding may step past the largest value
                    matrix.clamp_(-65504, 65504)
                slot.copy_(matrix.T if entry.coding == "transposed" else matrix)
            return stack.view(entry.shape) if expert is None else stack[0]

    @property
    def nbytes(self) -> int:
        return self._size

    @property
    def bits_per_weight(self) -> float:
        return 8 * self._size / weight_count(self)

    def table(self) -> pd.DataFrame:
        """List each tensor's bytes; the last rows are the tokenizer and the manifest."""
        rows = [
            {
                "name": name,
                **dict(zip(("layer", "role"), layer_and_role(name), strict=True)),
                "coding": "exact" if entry.coding == "exact" else "rounded",
                "weights": math.prod(entry.shape),
                "bytes": sum(sum(listing.sizes) for _, listing in self._places[name]),
            }
            for name, entry in sorted(self.entries.items(), key=lambda i: natural_order(i[0]))
        ]
        capsule = len(self.manifest.tokenizer)
        for name, size in (("tokenizer", capsule), ("manifest", self._start - capsule)):
            rows.append({"name": name, "role": name, "coding": "exact", "bytes": size})
        table = pd.DataFrame(rows)
        return table.assign(bits_per_weight=8 * table["bytes"] / table["weights"])

    def _parts(self) -> list[display.Part]:
        weights = weight_count(self)
        share = display.calibrated_share(self.manifest.calibrated, weights, self.calibrated_on)
        return [
            f"{self.path.name}: {weights:,} weights in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight{share}"
        ]


def is_mask(info: TensorInfo) -> bool:
    """Return whether it is an attention mask, which older checkpoints store."""
    return len(info.shape) == 4 and info.name.endswith("bias")


def weight_count(source: TensorSource) -> int:
    """Count the stored values, but for attention masks."""
    return sum(math.prod(info.shape) for info in source.tensors.values() if not is_mask(info)) or 1


def read(path: StrPath) -> WbkFile:
    """Open a file and check its structure. Each tensor is checked when it is read."""
    return WbkFile(path)


def write(path: StrPath, chunks: Iterable[bytes]) -> WbkFile:
    with atomic_file(path) as file:
        file.writelines(chunks)
    return read(path)


def restore(
    path: StrPath, folder: StrPath, *, dtype: str | None = None, shard_bytes: int = 2_000_000_000
) -> Restored:
    """Write a checkpoint folder, by default in the dtypes of the original."""
    file, cast = read(path), check_dtype(dtype)
    tensors = pending_tensors(file, cast, lambda name, _: file.tensor(name))
    plan = shards.split_by_size(tensors, shard_bytes)
    largest = max((math.prod(entry.shape) for entry in file.entries.values()), default=0)
    workers = min(torch.get_num_threads(), memory.free() // (2 * _WORKING_BYTES * largest + 1))
    nbytes = write_folder(folder, plan, file.side_files(), dtype, workers=workers)
    coded = [entry for entry in file.entries.values() if entry.coding != "exact"]
    matrices = sum(math.prod(entry.shape[:-2]) for entry in coded)
    missing = "" if file.config else "config.json, which the original lacked too"
    others = len(file.tensors) - len(coded)
    return Restored(as_path(folder), matrices, others, len(plan), nbytes, missing)
