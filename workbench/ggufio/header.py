"""The header of one GGUF file, with every count checked against the file's size.

Arrays (the vocabulary, mostly) are stepped over, and read on request. What leaves the keys readable
is no error here: a tensor type that is new to us, or data that is cut short.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from workbench.core.files import Reader, reading
from workbench.ggufio.values import LAYOUTS, MAX_NESTING, VALUE_TYPES

MAGIC = b"GGUF"
DEFAULT_ALIGNMENT = 32
MAX_STRING_BYTES = 100_000_000
MAX_ENTRIES = 10_000_000
MAX_NAMES = 1_000_000
MAX_AXES = 4
MAX_ALIGNMENT = 1 << 24


@dataclass(frozen=True)
class StoredArray:
    key: str
    type: str
    count: int
    path: Path
    start: int

    def read(self, most: int | None = None) -> list[Any]:
        count, element = self.count if most is None else min(most, self.count), self.type[1:-1]
        with reading(self.path, self.start) as reader:
            if element in LAYOUTS:
                return list(reader.unpack(f"<{count}{LAYOUTS[element]}", self.key))
            if element == "string":
                return [_string(reader, self.key) for _ in range(count)]
            return [_array(reader, self.key).read() for _ in range(count)]


@dataclass(frozen=True)
class Key:
    """A key, which lies at bytes [start, stop). An array's `value` is a `StoredArray`."""

    type: str
    value: Any
    start: int
    stop: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place. `shape` is in numpy's order; `nbytes` is None for an unknown type."""

    name: str
    shape: tuple[int, ...]
    type: str
    path: Path
    start: int
    nbytes: int | None


@dataclass(frozen=True)
class GgufHeader:
    """One file's layout: keys, the tensor table at [table_start, table_stop), then data."""

    path: Path
    size: int
    version: int
    keys: dict[str, Key]
    tensors: list[StoredTensor]
    table_start: int
    table_stop: int
    alignment: int
    data_start: int

    def damage(self) -> str | None:
        ends = [(tensor.start + (tensor.nbytes or 1), tensor.name) for tensor in self.tensors]
        if not (cut := sorted(end for end in ends if end[0] > self.size)):
            return None
        missing = cut[-1][0] - self.size
        return f"{self.path}: cut short: it needs {missing:,} more bytes, from {cut[0][1]} on"


def read_header(path: Path) -> GgufHeader:
    with reading(path) as reader:
        if reader.size < 4 or reader.take(4, "the magic") != MAGIC:
            raise reader.error("not a GGUF file")
        (version,) = reader.unpack("<I", "the version")
        if version not in (2, 3):
            found = "big-endian GGUF" if version and version % 65536 == 0 else f"version {version}"
            raise reader.error(f"{found} is not supported, only little-endian GGUF 2 and 3")
        tensor_count, key_count = (_count(reader, what, MAX_NAMES) for what in ("tensors", "keys"))
        keys = {}
        for _ in range(key_count):
            start, name = reader.position, _name(reader, "a key")
            if name in keys:
                raise reader.error(f"corrupt: it has the key {name} twice")
            keys[name] = Key(*_value(reader, name), start, reader.position)
        table_start = reader.position
        entries = [_entry(reader) for _ in range(tensor_count)]
        stated = keys.get("general.alignment")
        alignment = stated.value if stated else DEFAULT_ALIGNMENT
        if (
            type(alignment) is not int
            or not 0 < alignment <= MAX_ALIGNMENT
            or alignment.bit_count() != 1
        ):
            raise reader.error(
                f"general.alignment is {alignment!r:.40}, not a power of two up to 2^24"
            )
        stop = reader.position
        data_start = stop + -stop % alignment
        tensors = [_locate(reader, data_start, *entry) for entry in entries]
    return GgufHeader(
        path, reader.size, version, keys, tensors, table_start, stop, alignment, data_start
    )


def _count(reader: Reader, what: str, limit: int) -> int:
    (count,) = reader.unpack("<Q", f"the number of {what}")
    if count > min(limit, reader.size):
        raise reader.error(f"cut short or corrupt: it claims {count:,} {what} (limit: {limit:,})")
    return int(count)


def _length(reader: Reader, what: str) -> int:
    (length,) = reader.unpack("<Q", what)
    if length > MAX_STRING_BYTES:
        raise reader.error(f"corrupt: {what} claims {length:,} bytes")
    return int(length)


def _name(reader: Reader, what: str) -> str:
    return reader.text(_length(reader, what), what)


def _string(reader: Reader, key: str) -> str:
    # Some real vocabularies hold bytes that are not UTF-8.
    return reader.take(_length(reader, key), key).decode(errors="backslashreplace")


def _type(reader: Reader, key: str) -> str:
    (code,) = reader.unpack("<I", key)
    if code >= len(VALUE_TYPES):
        raise reader.error(f"{key} has unknown value type {code}")
    return VALUE_TYPES[int(code)]


def _value(reader: Reader, key: str) -> tuple[str, Any]:
    if (kind := _type(reader, key)) == "array":
        array = _array(reader, key)
        return array.type, array
    if kind == "string":
        return kind, _string(reader, key)
    return kind, reader.unpack(f"<{LAYOUTS[kind]}", key)[0]


def _array(reader: Reader, key: str, depth: int = 1) -> StoredArray:
    element, count = _type(reader, key), _count(reader, f"entries in {key}", MAX_ENTRIES)
    start = reader.position
    if element in LAYOUTS:
        reader.skip(count * struct.calcsize(f"<{LAYOUTS[element]}"), key)
    elif element == "string":
        _skip_strings(reader, count, key)
    elif depth == MAX_NESTING:
        raise reader.error(f"{key} nests arrays deeper than the limit of {MAX_NESTING}")
    else:
        inner = {_array(reader, key, depth + 1).type for _ in range(count)}
        element = inner.pop() if len(inner) == 1 else "array"
    return StoredArray(key, f"[{element}]", count, Path(reader.path), start)


def _skip_strings(reader: Reader, count: int, key: str) -> None:
    """Step over an array of strings. Nearly all of a header is here, so it must be quick."""
    at, length_at = reader.position, struct.Struct("<Q").unpack_from
    with mmap.mmap(reader.file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        try:
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
        except (struct.error, OverflowError):
            raise reader.error(f"cut short or corrupt: {key} runs past the end") from None
    reader.skip(at - reader.position, key)


def _entry(reader: Reader) -> tuple[str, tuple[int, ...], int, int]:
    name = _name(reader, "a tensor name")
    (axes,) = reader.unpack("<I", name)
    if not 1 <= axes <= MAX_AXES:
        raise reader.error(f"corrupt: {name} claims {axes} axes")
    *sizes, code, offset = reader.unpack(f"<{axes}QIQ", name)
    return name, tuple(reversed(sizes)), code, offset


def _locate(
    reader: Reader, data_start: int, name: str, shape: tuple[int, ...], code: int, offset: int
) -> StoredTensor:
    kind, nbytes = f"type {code}", None
    if code in GGML_QUANT_SIZES:
        known = GGMLQuantizationType(code)
        kind, (block_values, block_bytes) = known.name, GGML_QUANT_SIZES[known]
        if 0 in shape or shape[-1] % block_values:
            raise reader.error(f"{name} has shape {shape}, impossible for {kind}")
        nbytes = math.prod(shape) // block_values * block_bytes
    return StoredTensor(name, shape, kind, Path(reader.path), data_start + offset, nbytes)
