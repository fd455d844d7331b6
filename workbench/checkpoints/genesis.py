"""The bytes of a `.genesis` version 4 file: matrices as pairs of int8 factors.

The format has no checksum, so a flipped bit among the factors goes unnoticed. Everything that
can be checked is checked before any factor is read.
"""

import math
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.checkpoints.tensors import check_finite
from workbench.core import display
from workbench.core.errors import InputError, no_match
from workbench.core.files import Reader, StrPath, as_path, atomic_file, reading

VERSION = 4
MAX_RECORDS = 1_000_000
MAX_MATRIX_VALUES = 2**32
HEADER_BYTES = 86
_AFTER_VERSION = ">32s4s6I4fI"


@dataclass(frozen=True)
class Header:
    """The model's sizes (0 if unknown), and energy targets, which decoding ignores."""

    hidden: int = 0
    heads: int = 0
    kv_heads: int = 0
    ffn: int = 0
    blocks: int = 0
    vocab: int = 0
    energy: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    label: str = "workbench"


@dataclass(frozen=True, eq=False)
class Block:
    """`(u_scale·u)(v_scale·v)ᵀ`, with int8 `u` [rows, rank] and `v` [columns, rank]."""

    u: Tensor
    v: Tensor
    u_scale: float
    v_scale: float

    @classmethod
    def of(cls, factors: Any, rank: int | None = None) -> "Block":
        """Quantize `weights.Factors`, or anything else with a `left` and a `right`."""
        (u, u_scale), (v, v_scale) = (_to_int8(f[:rank].T) for f in (factors.left, factors.right))
        return cls(u, v, u_scale, v_scale)

    def scaled(self) -> tuple[Tensor, Tensor]:
        return self.u.float().mul_(self.u_scale), self.v.float().mul_(self.v_scale)


def _to_int8(factor: Tensor) -> tuple[Tensor, float]:
    scale = float(factor.abs().max() / 127) or float(np.float32(1e-9))
    return (factor / scale).round_().clamp_(-127, 127).to(torch.int8).contiguous(), scale


@dataclass(frozen=True, eq=False)
class Record:
    """One matrix, in the checkpoint's own layout."""

    name: str
    main: Block
    residual: Block | None = None

    def decode(self) -> Tensor:
        u, v = self.main.scaled()
        matrix = u @ v.T
        if self.residual:
            u, v = self.residual.scaled()
            matrix.addmm_(u, v.T)
        return matrix


@dataclass(frozen=True)
class RecordInfo:
    """A record's size, and each of its blocks: rank, two scales, and where its factors start."""

    name: str
    shape: tuple[int, int]
    rank: int
    residual_rank: int
    blocks: list[tuple[int, float, float, int]]
    nbytes: int


@dataclass(frozen=True, eq=False, repr=False)
class GenesisFile(display.Result):
    """An open file. Iterating reads one `Record` at a time."""

    path: Path
    header: Header
    entries: dict[str, RecordInfo]
    nbytes: int
    calibrated: int | None = None  # how many weights; known only to whoever wrote the file
    calibrated_on: str = ""

    def record(self, name: str) -> Record:
        if name not in self.entries:
            raise no_match(list(self.entries), name, str(self.path))
        shape, blocks = self.entries[name].shape, []
        for rank, u_scale, v_scale, start in self.entries[name].blocks:
            with reading(self.path, start) as reader:
                both = np.frombuffer(reader.take(sum(shape) * rank, name), np.int8)
            u, v = torch.tensor(both).view(sum(shape), rank).split_with_sizes(shape)
            blocks.append(Block(u, v, u_scale, v_scale))
        return Record(name, *blocks)

    def __iter__(self) -> Iterator[Record]:
        return map(self.record, self.entries)

    def tensor(self, name: str) -> Tensor:
        """Decode one matrix to float32."""
        matrix = self.record(name).decode()
        check_finite(matrix, f"{self.path}: {name}")
        return matrix

    @property
    def bits_per_weight(self) -> float:
        """The whole file over the weights that it stands for."""
        return 8 * self.nbytes / self._weights if self._weights else math.nan

    @property
    def _weights(self) -> int:
        return sum(math.prod(entry.shape) for entry in self.entries.values())

    def table(self) -> pd.DataFrame:
        rows = [
            (e.name, *e.shape, e.rank, e.residual_rank, e.nbytes) for e in self.entries.values()
        ]
        return pd.DataFrame(
            rows, columns=["name", "rows", "columns", "rank", "residual_rank", "bytes"]
        )

    def _parts(self) -> list[display.Part]:
        share = display.calibrated_share(self.calibrated, self._weights, self.calibrated_on)
        return [
            f"{self.path.name}: {len(self.entries):,} matrices in {self.nbytes:,} bytes, "
            f"{self.bits_per_weight:.2f} bits per weight{share}"
        ]


def record_bytes(name: str, shape: tuple[int, int], ranks: Iterable[int]) -> int:
    """Return the size of a record with a block of each of these ranks."""
    return 2 + len(name.encode()) + 8 + sum(12 + rank * sum(shape) for rank in ranks) + 1


def read(path: StrPath) -> GenesisFile:
    """Open a file and check its whole structure. Factors are read on demand."""
    with reading(path) as reader:
        header, count = _read_header(reader)
        entries: dict[str, RecordInfo] = {}
        for _ in range(count):
            entry = _scan_record(reader)
            if entries.setdefault(entry.name, entry) is not entry:
                raise reader.error(f"corrupt: it holds {entry.name} twice")
        if extra := reader.size - reader.position:
            raise reader.error(f"corrupt: {extra:,} bytes follow its last record")
        return GenesisFile(as_path(path).absolute(), header, entries, reader.size)


def _read_header(reader: Reader) -> tuple[Header, int]:
    if reader.size < 4 or reader.take(4, "the magic") != b"GENE":
        raise reader.error("not a .genesis file")
    (version,) = reader.unpack(">H", "the header")
    if version != VERSION:
        raise reader.error(f".genesis version {version} is not supported, only version {VERSION}")
    label, tag, *numbers, count = reader.unpack(_AFTER_VERSION, "the header")
    if tag != b"PERF":
        raise reader.error(f"corrupt: its header has the tag {tag!r}, not PERF")
    if count > MAX_RECORDS:
        raise reader.error(f"it claims {count:,} records; the limit is {MAX_RECORDS:,}")
    label = label.decode(errors="replace").rstrip(" ")
    fields: list[Any] = [*numbers[:6], tuple(numbers[6:]), label]
    return Header(*fields), count


def _check_shape(path: StrPath, name: str, rows: int, columns: int) -> None:
    if not 0 < rows * columns <= MAX_MATRIX_VALUES:
        raise InputError(
            f"{path}: {name} claims an impossible size, {rows:,} x {columns:,}; "
            f"the limit is {MAX_MATRIX_VALUES:,} values"
        )


def _scan_record(reader: Reader) -> RecordInfo:
    start, blocks = reader.position, []
    name = reader.text(reader.unpack(">H", "the next record")[0], "a tensor name")
    shape = reader.unpack(">II", name)
    _check_shape(reader.path, name, *shape)

    def skip_block() -> int:
        rank, u_scale, v_scale = reader.unpack(">Iff", name)
        if not math.isfinite(u_scale * v_scale):
            raise reader.error(f"corrupt: {name} has a NaN or infinite scale")
        blocks.append((rank, u_scale, v_scale, reader.position))
        reader.skip(rank * sum(shape), name)
        return int(rank)

    rank = skip_block()
    residual_rank = skip_block() if reader.take(1, name) != b"\0" else 0
    return RecordInfo(name, shape, rank, residual_rank, blocks, reader.position - start)


def write(path: StrPath, header: Header, records: Iterable[Record]) -> GenesisFile:
    """Write records as they come, atomically."""
    names: set[str] = set()
    with atomic_file(path) as file:
        file.write(_pack_header(header, 0))
        for record in records:
            if record.name in names or len(names) == MAX_RECORDS:
                raise InputError(f"{path}: {record.name} is given twice, or is one record too many")
            names.add(record.name)
            file.writelines(_pack_record(path, record))
        file.seek(0)
        file.write(_pack_header(header, len(names)))
    return read(path)


def _pack_header(header: Header, count: int) -> bytes:
    label = header.label.encode()
    if len(label) > 32:
        raise InputError(f"a .genesis label takes at most 32 bytes, not {len(label)}")
    sizes = (header.hidden, header.heads, header.kv_heads, header.ffn, header.blocks, header.vocab)
    try:
        rest = struct.pack(_AFTER_VERSION, label.ljust(32), b"PERF", *sizes, *header.energy, count)
    except struct.error as error:
        raise InputError(f"{header} does not fit a .genesis header: {error}") from None
    return b"GENE" + struct.pack(">H", VERSION) + rest


def _pack_record(path: StrPath, record: Record) -> Iterator[bytes]:
    name, shape = record.name.encode(), (len(record.main.u), len(record.main.v))
    if len(name) > 0xFFFF:
        raise InputError(f"{path}: a tensor name takes at most 65,535 bytes, not {len(name):,}")
    _check_shape(path, record.name, *shape)

    def pack_block(block: Block) -> Iterator[bytes]:
        rank = block.u.shape[-1]
        fits = [(f.dtype, f.shape) for f in (block.u, block.v)] == [
            (torch.int8, (n, rank)) for n in shape
        ]
        if not fits or not math.isfinite(block.u_scale * block.v_scale):
            raise InputError(
                f"{path}: {record.name} needs int8 factors of one rank, and finite scales"
            )
        yield struct.pack(">Iff", rank, block.u_scale, block.v_scale)
        yield from (factor.numpy().tobytes() for factor in (block.u, block.v))

    yield struct.pack(">H", len(name)) + name + struct.pack(">II", *shape)
    yield from pack_block(record.main)
    yield b"\1" if record.residual else b"\0"
    if record.residual:
        yield from pack_block(record.residual)
