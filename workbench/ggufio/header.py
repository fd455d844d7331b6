"""The header of a GGUF file, with every count checked against the file's size.

Arrays (the vocabulary, mostly) are stepped over, and read on request.
"""

import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from workbench.errors import InputError
from workbench.files import Reader, reading

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
MAX_STRING_BYTES = 100_000_000
MAX_ENTRIES = 10_000_000
MAX_AXES = 4


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    path: Path
    start: int
    nbytes: int


@dataclass(frozen=True)
class Array:
    key: str
    kind: int
    count: int
    path: Path
    start: int

    def read(self) -> list[Any]:
        with reading(self.path, self.start) as reader:
            if self.kind == _STRING:
                return [_string(reader, self.key) for _ in range(self.count)]
            return list(reader.unpack(f"<{self.count}{_SCALARS[self.kind]}", self.key))


@dataclass(frozen=True)
class Header:
    keys: dict[str, Any]
    tensors: list[StoredTensor]


def read_header(path: Path) -> Header:
    """The header of a model: of one file, or of all parts when `path` is one part of a split."""
    header = _read_part(path)
    count = header.keys.get("split.count", 1)
    if not isinstance(count, int) or count <= 1:
        return header
    named = re.fullmatch(r"(.*)-\d{5}-of-\d{5}\.gguf", path.name)
    stem = named[1] if named else path.stem
    parts = [
        _read_part(path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf"))
        for number in range(1, count + 1)
    ]
    return Header(parts[0].keys, [tensor for part in parts for tensor in part.tensors])


def _read_part(path: Path) -> Header:
    with reading(path) as reader:
        if reader.size < 4 or reader.take(4, "the magic") != b"GGUF":
            raise reader.error("not a GGUF file")
        (version,) = reader.unpack("<I", "the version")
        if version not in (2, 3):
            found = "big-endian GGUF" if version and version % 65536 == 0 else f"version {version}"
            raise reader.error(f"{found} is not supported, only little-endian GGUF 2 and 3")
        tensor_count, key_count = _count(reader, "tensors"), _count(reader, "keys")
        keys = {}
        for _ in range(key_count):
            key = _string(reader, "a key")
            keys[key] = _value(reader, key)
        entries = [_entry(reader) for _ in range(tensor_count)]
        alignment = keys.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise reader.error(f"general.alignment is {alignment!r}, not a power of two")
        data_start = reader.position + -reader.position % alignment
    tensors = [_locate(path, data_start, *entry) for entry in entries]
    for tensor in tensors:
        missing = tensor.start + tensor.nbytes - reader.size
        if missing > 0:
            raise reader.error(f"cut short: {tensor.name} needs {missing:,} more bytes")
    return Header(keys, tensors)


def _count(reader: Reader, what: str) -> int:
    (count,) = reader.unpack("<Q", f"the number of {what}")
    if count > min(MAX_ENTRIES, reader.size):
        raise reader.error(f"cut short or corrupt: it claims {count:,} {what}")
    return int(count)


def _string(reader: Reader, what: str) -> str:
    (length,) = reader.unpack("<Q", what)
    if length > MAX_STRING_BYTES:
        raise reader.error(f"corrupt: {what} claims {length:,} bytes")
    return reader.text(length, what)


def _value(reader: Reader, key: str) -> Any:
    (kind,) = reader.unpack("<I", key)
    if kind in _SCALARS:
        return reader.unpack("<" + _SCALARS[kind], key)[0]
    if kind == _STRING:
        return _string(reader, key)
    if kind != _ARRAY:
        raise reader.error(f"{key} has unknown value type {kind}")
    (kind,) = reader.unpack("<I", key)
    count = _count(reader, f"entries in {key}")
    array = Array(key, kind, count, Path(reader.path), reader.position)
    if kind in _SCALARS:
        reader.skip(count * struct.calcsize("<" + _SCALARS[kind]), key)
    elif kind == _STRING:
        for _ in range(count):
            reader.skip(reader.unpack("<Q", key)[0], key)
    else:
        raise reader.error(f"{key} is an array of unsupported type {kind}")
    return array


def _entry(reader: Reader) -> tuple[str, tuple[int, ...], int, int]:
    name = _string(reader, "a tensor name")
    (axes,) = reader.unpack("<I", name)
    if not 1 <= axes <= MAX_AXES:
        raise reader.error(f"corrupt: {name} claims {axes} axes")
    *sizes, kind, offset = reader.unpack(f"<{axes}QIQ", name)
    return name, tuple(reversed(sizes)), kind, offset


def _locate(
    path: Path, data_start: int, name: str, shape: tuple[int, ...], kind: int, offset: int
) -> StoredTensor:
    if kind not in GGML_QUANT_SIZES:
        raise InputError(f"{path}: {name} has tensor type {kind}, which `gguf` does not know")
    number_format = GGMLQuantizationType(kind)
    block_values, block_bytes = GGML_QUANT_SIZES[number_format]
    if 0 in shape or shape[-1] % block_values:
        raise InputError(f"{path}: {name} has shape {shape}, impossible for {number_format.name}")
    nbytes = math.prod(shape) // block_values * block_bytes
    return StoredTensor(name, shape, number_format, path, data_start + offset, nbytes)
