"""A GGUF model, in one file or in parts, as tables."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core import display
from workbench.core.errors import InputError, printable
from workbench.core.files import StrPath, as_path, reading
from workbench.core.mapping import ReadOnly
from workbench.core.progress import progress
from workbench.ggufio.header import GgufHeader, Key, StoredArray, StoredTensor, read_header

MAX_PARTS = 99_999
_PREVIEW_ENTRIES, _PREVIEW_CHARACTERS = 6, 80
_PREAMBLE_BYTES, _CHUNK = 24, 1 << 23


class Keys(ReadOnly[str, Any]):
    """Values by key. An array is read from the file each time that it is asked for."""

    def __init__(self, keys: Mapping[str, Key]) -> None:
        self._entries: Mapping[str, Key] = keys

    def __getitem__(self, name: str) -> Any:
        value = self._entries[name].value
        return value.read() if isinstance(value, StoredArray) else value

    def type(self, name: str) -> str:
        return self._entries[name].type

    def length(self, name: str) -> int | None:
        """Return an array's length, without reading it; None if there is no such array."""
        key = self._entries.get(name)
        return key.value.count if key and isinstance(key.value, StoredArray) else None

    def preview(self, name: str) -> str:
        key = self._entries[name]
        value = (
            key.value.read(_PREVIEW_ENTRIES) if isinstance(key.value, StoredArray) else key.value
        )
        text = f"{value:.7g}" if key.type == "f32" else repr(value)
        if len(text) > _PREVIEW_CHARACTERS or (self.length(name) or 0) > _PREVIEW_ENTRIES:
            size = (
                f"{self.length(name):,} entries"
                if isinstance(value, list)
                else f"{len(value):,} characters"
            )
            text = f"{text[: min(len(text) - 1, _PREVIEW_CHARACTERS)]} ... ({size})"
        return text


@dataclass(frozen=True, eq=False, repr=False)
class GgufFile:
    """The headers of a model. `keys` are those of its first part, as in llama.cpp."""

    parts: tuple[GgufHeader, ...]

    @property
    def paths(self) -> list[Path]:
        return [part.path for part in self.parts]

    @cached_property
    def keys(self) -> Keys:
        return Keys(self.parts[0].keys)

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        return {tensor.name: tensor for part in self.parts for tensor in part.tensors}

    @property
    def damage(self) -> str | None:
        """What is missing from its tensor data, if anything."""
        return next(filter(None, (part.damage() for part in self.parts)), None)

    def check(self) -> None:
        if self.damage:
            raise InputError(self.damage)

    def key_table(self) -> pd.DataFrame:
        rows = [(name, self.keys.type(name), self.keys.preview(name)) for name in self.keys]
        return pd.DataFrame(rows, columns=["key", "type", "value"])

    def tensor_table(self) -> pd.DataFrame:
        """List the tensors. Shapes are in numpy's order; `start` is an offset in the `part`."""
        rows = [
            (t.name, t.shape, t.type, t.nbytes, number, t.start)
            for number, part in enumerate(self.parts, 1)
            for t in part.tensors
        ]
        return pd.DataFrame(
            rows, columns=["name", "shape", "type", "bytes", "part", "start"], dtype=object
        )

    def role_table(self) -> pd.DataFrame:
        """Sum the bytes by role and type, largest first. The last row is all but the tensors."""
        sums: dict[tuple[str, str], tuple[int, int]] = {}
        for tensor, start, stop in (extent for part in self.parts for extent in _extents(part)):
            key = re.sub(r"blk\.\d+\.|\.weight$", "", tensor.name), tensor.type
            count, nbytes = sums.get(key, (0, 0))
            sums[key] = count + 1, nbytes + stop - start
        rows = sorted(((*key, *found) for key, found in sums.items()), key=lambda row: -row[3])
        whole = sum(part.size for part in self.parts)
        rows.append(("header and padding", "", 0, max(whole - sum(row[3] for row in rows), 0)))
        table = pd.DataFrame(rows, columns=["role", "type", "tensors", "bytes"])
        return table.assign(share=table["bytes"] / whole)

    def byte_map(self) -> pd.DataFrame:
        """List every byte of every part, in spans of one `kind`."""
        rows = [(n, *span) for n, part in enumerate(self.parts, 1) for span in _spans(part)]
        return pd.DataFrame(rows, columns=["part", "kind", "name", "start", "bytes"])

    def to_json(self) -> str:
        """Return the headers as JSON, arrays in full. NaN and infinity become text."""
        record = {
            "files": [path.name for path in self.paths],
            "version": self.parts[0].version,
            "alignment": self.parts[0].alignment,
            "damage": self.damage,
            "keys": {
                k: {"type": self.keys.type(k), "value": _finite(v)} for k, v in self.keys.items()
            },
            "tensors": self.tensor_table().to_dict("records"),
        }
        return json.dumps(record, indent=1)

    def summary(self) -> str:
        parameters = sum(math.prod(tensor.shape) for tensor in self.tensors.values())
        parts = f" in {len(self.parts)} parts" * (len(self.parts) > 1)
        stale = self.keys.get("split.count", 1) > len(self.parts)
        notes = " (whole, but llama.cpp will want more parts: remove split.count)" * stale
        notes += " (cut short)" * bool(self.damage)
        return (
            f"{printable(self.paths[0].name)}: GGUF {self.parts[0].version}, "
            f"{sum(part.size for part in self.parts):,} bytes{parts}, {len(self.keys):,} keys, "
            f"{len(self.tensors):,} tensors, {parameters:,} values{notes}"
        )

    def __repr__(self) -> str:
        return f"<{self.summary()}>"

    def __str__(self) -> str:
        roles = self.role_table()
        roles = roles.assign(
            bytes=roles["bytes"].map("{:,}".format), share=roles["share"].map("{:.1%}".format)
        )
        tables = map(display.columns, (roles, self.key_table(), self.tensor_table()))
        return "\n\n".join([self.summary(), *tables])

    def _repr_html_(self) -> str:
        return display.paragraph(self.summary()) + display.text_table(self.key_table())


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _spans(part: GgufHeader) -> Iterator[tuple[str, str, int, int]]:
    yield "preamble", "", 0, _PREAMBLE_BYTES
    yield from (("key", name, key.start, key.stop - key.start) for name, key in part.keys.items())
    yield "tensor table", "", part.table_start, part.table_stop - part.table_start
    at = part.table_stop
    for tensor, start, stop in _extents(part):
        if start > at:
            yield "padding", "", at, start - at
        yield "tensor", tensor.name, start, stop - start
        at = max(at, stop)
    if part.size > at:
        yield "padding", "", at, part.size - at


def _extents(part: GgufHeader) -> Iterator[tuple[StoredTensor, int, int]]:
    """Yield each tensor's range of bytes. One of unknown type reaches to the next."""
    ordered = sorted(part.tensors, key=lambda tensor: tensor.start)
    for tensor, following in zip(
        ordered, [*(t.start for t in ordered[1:]), part.size], strict=False
    ):
        stop = following if tensor.nbytes is None else tensor.start + tensor.nbytes
        yield tensor, min(tensor.start, part.size), min(stop, part.size)


def part_paths(path: Path, count: int) -> list[Path]:
    stem = re.sub(r"-\d{5}-of-\d{5}$", "", path.stem)
    return [path.with_name(f"{stem}-{n:05}-of-{count:05}.gguf") for n in range(1, count + 1)]


def open_gguf(path: StrPath | GgufFile) -> GgufFile:
    """Read the header of a file or, given any part of a split model, of all its parts."""
    if isinstance(path, GgufFile):
        return path
    parts = [read_header(as_path(path))]
    count = Keys(parts[0].keys).get("split.count", 1)
    if type(count) is not int or count > MAX_PARTS:
        raise InputError(f"{path}: corrupt: split.count is {count!r:.40}")
    paths = part_paths(as_path(path), count) if count > 1 else []
    if missing := next((part for part in paths if not part.exists()), None):
        # A file that holds every tensor was joined by a tool that left the split keys in.
        if Keys(parts[0].keys).get("split.tensors.count") != len(parts[0].tensors):
            raise InputError(f"{path}: is one of {count} parts, and {missing.name} is missing")
    elif paths:
        parts = [parts[0] if part == parts[0].path else read_header(part) for part in paths]
        for number, part in enumerate(parts):
            if Keys(part.keys).get("split.no", number) != number:
                raise InputError(f"{part.path}: its split.no says that it is another part")
    opened, stored = GgufFile(tuple(parts)), sum(len(part.tensors) for part in parts)
    if len(opened.tensors) < stored:
        raise InputError(f"{path}: corrupt: two tensors have the same name")
    if count > 1 and opened.keys.get("split.tensors.count", stored) != stored:
        raise InputError(
            f"{path}: its parts hold {stored} tensors, not what split.tensors.count says"
        )
    return opened


def _sha256(path: Path, start: int, stop: int) -> str:
    digest = hashlib.sha256()
    with reading(path, start) as reader:
        for at in range(start, stop, _CHUNK):
            digest.update(reader.take(min(_CHUNK, stop - at), "a tensor"))
    return digest.hexdigest()


def diff(
    first: StrPath | GgufFile, second: StrPath | GgufFile, *, data: bool = True
) -> pd.DataFrame:
    """List each key or tensor that differs. Order, padding and splitting do not count.

    `data=False` compares tensors by type and shape alone, and so reads only the headers.
    """
    ours, theirs = (_fingerprints(open_gguf(file), data) for file in (first, second))
    absent = ("", "absent")
    rows = [
        (*item, ours.get(item, absent)[1], theirs.get(item, absent)[1])
        for item in ours | theirs
        if ours.get(item, absent)[0] != theirs.get(item, absent)[0]
    ]
    return pd.DataFrame(rows, columns=["kind", "name", "first", "second"])


def _fingerprints(file: GgufFile, data: bool) -> dict[tuple[str, str], tuple[str, str]]:
    """Return a value to compare, and one to show, for each key and tensor."""
    first = file.parts[0]
    found = {
        ("key", name): (
            _sha256(first.path, key.start, key.stop),
            f"{key.type} {file.keys.preview(name)}",
        )
        for name, key in first.keys.items()
        if not name.startswith("split.")
    }
    extents = [extent for part in file.parts for extent in _extents(part)]
    for tensor, start, stop in progress(extents, "comparing"):
        text = f"{tensor.type} {tensor.shape}"
        text += f" sha256 {_sha256(tensor.path, start, stop)[:16]}" if data else ""
        found["tensor", tensor.name] = text, text
    return found
