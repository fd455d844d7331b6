"""One column of text or chats from a JSONL, CSV or Parquet file."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, first_line, naming
from workbench.core.files import MAX_TEXT_BYTES, read_text, reading

_USUAL_NAMES = ("text", "messages")
_PARQUET_ROWS_AT_ONCE = 256

# Each row's place in the file, the name of the column, and its value.
Cells = Iterator[tuple[str, str, Any]]


def read_column(path: Path, column: str | None) -> tuple[str, list[str], list[str]]:
    """The column's name, the words of each row and, if they are chats, each as JSON."""
    name, passages, chats, size = "", [], [], 0
    with naming(path):
        for where, name, value in READERS[path.suffix.lower()](path, column):
            if value is None or value == []:
                continue
            if name == "messages" and isinstance(value, str) and value.startswith("["):
                value = _parsed(value, where)
            if isinstance(value, str):
                passages.append(value)
            else:
                messages = _messages(value, where)
                chats.append(json.dumps(messages, ensure_ascii=False, sort_keys=True, default=str))
                passages.append("\n\n".join(map(_words, messages)))
            if 0 < len(chats) < len(passages):
                raise InputError(f"{where}: the column mixes plain text and chat messages")
            try:
                size += len((chats or passages)[-1].encode())
            except UnicodeEncodeError:
                raise InputError(f"{where}: holds half of a surrogate pair") from None
            if size > MAX_TEXT_BYTES:
                raise InputError(f"holds more than the limit of {MAX_TEXT_BYTES:,} bytes of text")
        if not chats and not any(passages):
            raise InputError("has no row of text")
    return name, passages, chats


def _choose(holds_text: Mapping[str, bool], column: str | None) -> str:
    if column is not None:
        if column not in holds_text:
            raise InputError(f"has no column {column!r}, only {_listed(holds_text)}")
        return column
    possible = [name for name, is_text in holds_text.items() if is_text]
    usual = [name for name in possible if name.lower() in _USUAL_NAMES]
    if len(usual or possible) != 1:
        raise InputError(
            f"which column holds the text? Name one of {_listed(holds_text)} with --column, "
            "or with Text.read(path, column=)"
        )
    return (usual or possible)[0]


def _listed(names: Mapping[str, bool]) -> str:
    return f"{', '.join(map(repr, names)):.300}"


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and "content" in m for m in value
    ):
        raise InputError(
            f"{where}: {value!r:.60} is neither text nor a list of messages, "
            'each with a "role" and a "content"'
        )
    # Parquet gives every message the fields of all, and a template asks only whether one is there.
    return [
        {key: _unix(part) for key, part in message.items() if part is not None or key == "content"}
        for message in value
    ]


def _unix(value: Any) -> Any:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _words(message: dict[str, Any]) -> str:
    return str(message["content"] or "")


def _lines(text: str) -> Iterator[str]:
    # Not splitlines, which holds them all at once, and also breaks at what a JSON string may hold.
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{where}: not valid JSON ({error}); a file named .txt is read as it is"
        ) from None


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """A .json file may hold one list of rows. Otherwise each line is a row."""
    text = read_text(path)
    if path.suffix.lower() == ".json" and re.match(r"\s*\[", text):
        yield from ((f"row {n:,}", row) for n, row in enumerate(_parsed(text, "its list"), 1))
        return
    for number, line in enumerate(_lines(text), 1):
        if line.strip():
            yield (where := f"line {number:,}"), _parsed(line.rstrip(), where)


def _json_cells(path: Path, column: str | None) -> Cells:
    name = None
    for where, row in _json_rows(path):
        if not isinstance(row, dict):
            yield where, "", row
            continue
        if name is None:
            name = _choose({k: isinstance(v, str | list | None) for k, v in row.items()}, column)
        if name not in row:
            raise InputError(f"{where}: has no {name!r}")
        yield where, name, row[name]


def _csv_cells(path: Path, column: str | None) -> Cells:
    text = read_text(path).lstrip("\n")
    # Spreadsheets in many countries write semicolons.
    delimiter = max(",;\t", key=next(_lines(text), "").count)
    is_tsv = path.suffix.lower() == ".tsv"
    rows = csv.reader(_lines(text), delimiter="\t" if is_tsv else delimiter, strict=True)
    csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        header = [name.strip() for name in next(rows, [""])]
        name = _choose(dict.fromkeys(header, True), column)
        if header.count(name) > 1:
            raise InputError(f"has two columns named {name!r}")
        for row in (row for row in rows if any(map(str.strip, row))):
            where = f"line {rows.line_num:,}"
            if len(row) != len(header):
                raise InputError(f"{where}: has {len(row)} cells, but the header {len(header)}")
            yield where, name, row[header.index(name)]
    except csv.Error as error:
        raise InputError(f"line {rows.line_num:,}: not valid CSV: {error}") from None


def _parquet_cells(path: Path, column: str | None) -> Cells:
    import pyarrow
    from pyarrow import parquet

    try:
        with reading(path) as reader:
            file = parquet.ParquetFile(reader.file)
            kinds = {field.name: str(field.type) for field in file.schema_arrow}
            name = _choose({name: "string" in kind for name, kind in kinds.items()}, column)
            batches = file.iter_batches(_PARQUET_ROWS_AT_ONCE, columns=[name])
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            yield from ((f"row {n:,}", name, value) for n, value in enumerate(values, 1))
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"cut short, corrupt or not Parquet: {first_line(error)}") from None


READERS: dict[str, Callable[[Path, str | None], Cells]] = {
    ".jsonl": _json_cells,
    ".ndjson": _json_cells,
    ".json": _json_cells,
    ".csv": _csv_cells,
    ".tsv": _csv_cells,
    ".parquet": _parquet_cells,
}
