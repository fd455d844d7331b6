"""The bytes of a `.wbk` file: safetensors with a manifest, a tokenizer capsule and coded weights.

The header holds the manifest's hash, and the manifest a CRC of everything else. The header itself
must equal the one that its numbers imply, so no bit of the file goes unchecked.
"""

import hashlib
import json
import lzma
import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.shards import DTYPES
from workbench.coding import entropy
from workbench.core.errors import InputError
from workbench.core.files import Reader, inflate

VERSIONS = ("1", "2")  # the last is written; it may hold matrices of the first
MAX_VALUES = 2**33
MAX_MANIFEST_BYTES = 100_000_000
CODINGS = ("exact", "matrix", "transposed")

_PARTS = ("manifest", "tokenizer", "weights")
_MAX_HEADER_BYTES = 4096
_LZMA: dict[str, Any] = {
    "format": lzma.FORMAT_RAW,
    "filters": [{"id": lzma.FILTER_LZMA2, "dict_size": 2**20, "lc": 0, "pb": 0}],
}


def _inflate(data: bytes, limit: int) -> bytes:
    return inflate(lzma.LZMADecompressor(**_LZMA), data, limit)


@dataclass(frozen=True)
class Piece:
    """One matrix or exact tensor. `parts` are its bytes, then a left and right factor per rank."""

    parts: tuple[bytes, ...]
    ranks: tuple[int, ...] = ()

    @property
    def listing(self) -> "Listing":
        return Listing(zlib.crc32(b"".join(self.parts)), tuple(map(len, self.parts)), self.ranks)

    def matrix(self, shape: tuple[int, int]) -> Tensor:
        return self.add_factors(entropy.unpack(self.parts[0], shape).values())

    def add_factors(self, values: Tensor, sign: int = 1) -> Tensor:
        """Add the products of its low-rank factors to `values`, in place."""
        for rank, *sides in zip(self.ranks, self.parts[1::2], self.parts[2::2], strict=True):
            pairs = zip(sides, values.shape, strict=True)
            left, right = (entropy.unpack(side, (n, rank)).values() for side, n in pairs)
            values.addmm_(left, right.T, alpha=sign)
        return values


class Listing(NamedTuple):
    """A piece's checksum, sizes and ranks, as the manifest lists them."""

    crc: int
    sizes: tuple[int, ...]
    ranks: tuple[int, ...] = ()


Place = tuple[int, Listing]  # where a piece lies, counted from the start of the weights


@dataclass(frozen=True)
class Entry:
    """A tensor as the source stored it. A stack of experts has a piece for each."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    coding: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def matrix_shape(self) -> tuple[int, int]:
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.coding == "transposed" else (rows, columns)


@dataclass(frozen=True)
class Manifest:
    """All of a file but its weights. `configs` are the texts of config.json and the like."""

    entries: Sequence[Entry]
    aliases: Mapping[str, str]
    configs: Mapping[str, str]
    tokenizer: bytes  # a capsule, which holds the source's other small files too
    calibrated: int | None = None  # how many weights; the first files did not say


def pack_exact(tensor: Tensor) -> bytes:
    """Compress losslessly, by byte plane: neighbours' high bytes are alike, low ones noise."""
    planes = tensor.contiguous().reshape(-1).view(torch.uint8).reshape(-1, tensor.itemsize).T
    return lzma.compress(planes.numpy().tobytes(), **_LZMA)


def unpack_exact(data: bytes, entry: Entry) -> Tensor:
    dtype, planes = DTYPES[entry.dtype], np.frombuffer(_inflate(data, entry.nbytes), np.uint8)
    if len(planes) != entry.nbytes:
        raise InputError("corrupt: it has the wrong length")
    tensor = torch.empty(entry.shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = planes.reshape(dtype.itemsize, -1).T.ravel()
    return tensor


def head(manifest: Manifest, listings: Mapping[str, Sequence[Listing]]) -> list[bytes]:
    """Return the bytes that come before the pieces, which follow in the entries' order."""
    stored = {
        "tensors": [
            [e.name, e.shape, e.dtype, e.coding, listings[e.name]] for e in manifest.entries
        ],
        "aliases": manifest.aliases,
        "settings": manifest.configs,
        "tokenizer_crc": zlib.crc32(manifest.tokenizer),
        "calibrated": manifest.calibrated,
    }
    packed = lzma.compress(json.dumps(stored, separators=(",", ":")).encode(), **_LZMA)
    weights = sum(sum(piece.sizes) for pieces in listings.values() for piece in pieces)
    header = _header(VERSIONS[-1], packed, len(manifest.tokenizer), weights)
    return [struct.pack("<Q", len(header)), header, packed, manifest.tokenizer]


def assemble(manifest: Manifest, pieces: Mapping[str, Sequence[Piece]]) -> list[bytes]:
    """Return the file, as chunks to write one after another."""
    listings = {name: [piece.listing for piece in listed] for name, listed in pieces.items()}
    weights = [part for e in manifest.entries for piece in pieces[e.name] for part in piece.parts]
    return [*head(manifest, listings), *weights]


def _header(version: str, manifest: bytes, *sizes: int) -> bytes:
    digest = hashlib.sha256(manifest).hexdigest()
    header: dict[str, object] = {
        "__metadata__": {"format": "wbk", "version": version, "manifest_sha256": digest}
    }
    offset = 0
    for part, size in zip(_PARTS, (len(manifest), *sizes), strict=True):
        header[part] = {"dtype": "U8", "shape": [size], "data_offsets": [offset, offset + size]}
        offset += size
    return json.dumps(header, separators=(",", ":")).encode()


def scan(reader: Reader) -> tuple[Manifest, dict[str, list[Place]]]:
    """Read and check all but the weights, which start where this leaves the reader."""
    try:
        length = reader.unpack("<Q", "the header")[0]
        header = reader.take(length, "the header") if length <= _MAX_HEADER_BYTES else b""
        fields = json.loads(header)
        if fields["__metadata__"]["format"] != "wbk":
            raise KeyError("format")
        version = fields["__metadata__"]["version"]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError("not a .wbk file, or its header is corrupt") from None
    if version not in VERSIONS:
        raise InputError(f".wbk version {version!s:.20} is not supported, only 1 and 2")
    try:
        sizes = [_count(fields[part]["shape"][0]) for part in _PARTS]
        reader.require(sum(sizes), "its data")
        manifest, tokenizer = (reader.take(size, "its data") for size in sizes[:2])
        if (
            header != _header(version, manifest, *sizes[1:])
            or reader.position + sizes[2] != reader.size
        ):
            raise InputError("corrupt: its header, manifest and length do not agree")
        return _parse(json.loads(_inflate(manifest, MAX_MANIFEST_BYTES)), tokenizer, sizes[2])
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError("corrupt: its header or manifest is malformed") from None


def _count(value: object, least: int = 0, most: float = math.inf) -> int:
    if type(value) is not int or not least <= value <= most:
        raise ValueError(value)
    return value


def _parse(manifest: Any, tokenizer: bytes, total: int) -> tuple[Manifest, dict[str, list[Place]]]:
    if zlib.crc32(tokenizer) != manifest["tokenizer_crc"]:
        raise InputError("corrupt: its tokenizer fails its checksum")
    entries, start = [], 0
    places: dict[str, list[Place]] = {}
    for name, shape, dtype, coding, pieces in manifest["tensors"]:
        entry = Entry(name, tuple(map(_count, shape)), dtype, coding)
        _check_entry(entry, len(pieces))
        places[name] = []
        for crc, sizes, ranks in pieces:
            _count(len(sizes) - 2 * len(ranks), 1, 1)
            ranks = [_count(rank, 1, min(entry.shape[-2:])) for rank in ranks]
            places[name].append((start, Listing(crc, tuple(map(_count, sizes)), tuple(ranks))))
            start += sum(sizes)
        entries.append(entry)
    aliases, configs = manifest["aliases"], manifest["settings"]
    "".join([*places, *configs.values()]).encode()  # all must be text
    if start != total or len(places) != len(entries) or set(aliases.values()) - set(places):
        raise ValueError(start)
    if (calibrated := manifest.get("calibrated")) is not None:
        _count(calibrated)
    return Manifest(entries, aliases, configs, tokenizer, calibrated), places


def check_size(entry: Entry) -> None:
    if math.prod(max(n, 1) for n in entry.shape) > MAX_VALUES:
        raise InputError(f"{entry.name} has more than the limit of {MAX_VALUES:,} values")


def _check_entry(entry: Entry, pieces: int) -> None:
    check_size(entry)
    if entry.coding not in CODINGS or entry.dtype not in DTYPES:
        raise ValueError(entry)
    exact, shape = entry.coding == "exact", entry.shape
    if pieces != (1 if exact else math.prod(shape[:-2])):
        raise ValueError(entry)
    if not exact and (len(shape) not in (2, 3) or 0 in shape):
        raise ValueError(entry)
