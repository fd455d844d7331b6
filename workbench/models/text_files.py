"""Passages or chats from files (plain, compressed or tables), folders and rows of a data set."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pyarrow import parquet

from workbench.core.errors import InputError, first_line, naming
from workbench.core.files import MAX_TEXT_BYTES, clean_text, read_bytes, reading
from workbench.core.progress import progress
from workbench.ggufio.header import MAGIC
from workbench.models.messages import Chat, as_chat, parse_json, to_json

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ROWS_AT_ONCE = 256
_MOST_NULS = 3  # at the start of a text; an export may leave a few
_OF_A_SAVED_DATASET = ("dataset_info.json", "dataset_dict.json", "state.json")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ALPACA = ("instruction", "input", "output")
_BESIDE_CHATS = ("system", "tools", "history")


@dataclass(frozen=True)
class Records:
    """The `columns` that were read, the words of each row and, if they are chats, each as JSON."""

    columns: Sequence[str]
    passages: list[str]
    chats: list[str]


def read_path(path: Path, columns: Sequence[str]) -> Records:
    """Read a file, or all in a folder and below it that are not hidden, in order of name."""
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        return _read_file(path, columns)
    found = (file for file in path.rglob("*") if file.is_file())
    files = sorted(f for f in found if not any(p[0] == "." for p in f.relative_to(path).parts))
    if any(file.suffix == ".arrow" for file in files):
        files = [file for file in files if file.name not in _OF_A_SAVED_DATASET]
    passages, chats, size = [], [], 0
    for file in progress(files, "reading"):
        records = _read_file(file, columns)
        passages += records.passages
        chats += records.chats
        with naming(path):
            if 0 < len(chats) < len(passages):
                raise InputError(f"mixes plain text and chat messages, as of {file.name}")
            _check_size(size := size + sum(map(len, records.chats or records.passages)))
    if not passages:
        raise InputError(f"{path}: holds no file of text")
    return Records(columns, passages, chats)


def _read_file(path: Path, columns: Sequence[str]) -> Records:
    """Read a table by its ending, and any other file as one passage."""
    name = path.name.lower()
    ending = Path(Path(name).stem if Path(name).suffix in _COMPRESSIONS else name).suffix
    with naming(path):
        if ending in (".parquet", ".arrow"):
            return _arrow_records(path, columns)
        if ending == ".calibration":
            raise InputError("is no text; open it with weights.Calibration.load")
        text = _text(path)
        if ending not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
            return Records((), [text], [])
        try:
            rows = _csv_rows(text, ending) if ending[-2:] == "sv" else _json_rows(text, ending)
        except InputError:
            raise
        except ValueError as error:
            kind = "CSV" if ending[-2:] == "sv" else "JSON"
            raise InputError(f"not valid {kind}: {first_line(error)}") from None
        return read_rows(rows, columns)


def _text(path: Path) -> str:
    data = read_bytes(path, MAX_TEXT_BYTES)
    if compression := _COMPRESSIONS.get(path.suffix.lower()):
        try:
            data = pyarrow.input_stream(pyarrow.py_buffer(data), compression).read(
                MAX_TEXT_BYTES + 1
            )
        except OSError as error:
            raise InputError(f"cut short, corrupt or not {compression}: {error}") from None
        _check_size(len(data))
    if data.startswith(MAGIC) and b"\0" in data[:8]:
        raise InputError("is GGUF, not text; for an imatrix, give the text that it was made from")
    if data[:1000].count(0) > _MOST_NULS and not data.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise InputError(
            "is binary, not UTF-8 text; tables are read as .parquet or .arrow, and compressed "
            f"files as {', '.join(_COMPRESSIONS)}"
        )
    return clean_text(data, path)


def _json_rows(text: str, ending: str) -> list[Any]:
    read = partial(pd.read_json, typ="series", dtype=False, convert_axes=False, precise_float=True)
    try:
        rows: Any = read(io.StringIO(text), lines=ending != ".json")
    except ValueError as error:
        if not str(error).startswith("Trailing data"):
            raise
        rows = read(io.StringIO(text), lines=True)  # as `datasets` writes a .json file
    return list(rows) if isinstance(rows.index, pd.RangeIndex) else [rows.to_dict()]


def _csv_rows(text: str, ending: str) -> list[dict[str, str]]:
    # Left to itself, pandas would cut a lone column named "text" at each t.
    separator = (
        "\t" if ending == ".tsv" else max(",;\t", key=text.lstrip().partition("\n")[0].count)
    )
    csv.field_size_limit(MAX_TEXT_BYTES)
    # The quicker engine would fill a short row in, and end a cell at a NUL.
    options: dict[str, Any] = {"engine": "python", "header": None, "dtype": str, "na_filter": False}
    table = pd.read_csv(io.StringIO(text), sep=separator, **options)
    if (short := table.isna().any(axis=1)).any():
        raise InputError(f"row {short.argmax():,}: has fewer cells than the header")
    header, *rows = table.to_numpy().tolist()
    names = [name.strip() for name in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"has two columns named {twice[0]!r}")
    return [dict(zip(names, row, strict=True)) for row in rows if any(map(str.strip, row))]


def _arrow_records(path: Path, columns: Sequence[str]) -> Records:
    """Read Parquet or Arrow a batch at a time, since the file may be far larger than its text."""
    try:
        with reading(path) as reader:
            if path.suffix.lower() == ".arrow":
                batches = pyarrow.ipc.open_stream(reader.file)
                schema = batches.schema
            else:
                schema = (file := parquet.ParquetFile(reader.file)).schema_arrow
            columns = _choose_columns(
                {field.name: "string" in str(field.type) for field in schema}, columns
            )
            wanted = [name for name in schema.names if name in (*columns, *_BESIDE_CHATS)]
            if path.suffix.lower() != ".arrow":
                batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted)
            rows = (row for batch in batches for row in batch.select(wanted).to_pylist())
            return _read_columns(({k: _drop_nulls(v) for k, v in r.items()} for r in rows), columns)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        kind = path.suffix[1:].title()
        raise InputError(f"cut short, corrupt or not {kind}: {first_line(error)}") from None


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_TEXT_BYTES:
        raise InputError(f"holds more than the limit of {MAX_TEXT_BYTES:,} bytes of text")


def _drop_nulls(value: Any) -> Any:
    """Drop the null fields with which Arrow pads each object of a list to match the others."""
    if isinstance(value, dict):
        return {k: _drop_nulls(v) for k, v in value.items() if v is not None or k == "content"}
    return list(map(_drop_nulls, value)) if isinstance(value, list | np.ndarray) else value


def read_rows(rows: Sequence[Any], columns: Sequence[str] = ()) -> Records:
    """Read rows, each of which is a string, a list of messages, or an object with columns."""
    if len(rows) == 1 and isinstance(rows[0], dict) and not columns:
        lists = [
            v for v in rows[0].values() if isinstance(v, list) and v and isinstance(v[0], dict)
        ]
        if len(lists) == 1 and not any(map(_is_message, lists[0])) and not _usual(rows[0]):
            rows = lists[0]  # such as {"data": [rows]}
    if rows and not columns and all(map(_is_message, rows)):
        rows = [rows]
    holds_text: dict[str, bool] = {}
    for row in (row for row in rows if isinstance(row, dict)):
        for name, value in row.items():
            holds_text[name] = holds_text.get(name, False) or isinstance(
                value, str | list | np.ndarray | None
            )
    return _read_columns(rows, _choose_columns(holds_text, columns) if holds_text else ())


def _is_message(row: Any) -> bool:
    return isinstance(row, dict) and ({"role", "content"} <= {*row} or {"from", "value"} <= {*row})


def _usual(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower() in ("text", *_CHAT_COLUMNS)]


def _choose_columns(holds_text: Mapping[str, bool], columns: Sequence[str]) -> Sequence[str]:
    names = f"{', '.join(map(repr, holds_text)):.300}"
    if absent := [name for name in columns if name not in holds_text]:
        raise InputError(f"has no column {absent[0]!r}, only {names}")
    possible = [name for name, is_text in holds_text.items() if is_text]
    if columns or len(_usual(possible) or possible) == 1:
        return columns or _usual(possible) or possible
    if not _usual(possible) and {"instruction", "output"} <= {*possible}:
        return _ALPACA
    raise InputError(
        f"which column holds the text? Name one or more of {names} with --column, "
        "or with Text.read(path, column=)"
    )


def _read_columns(rows: Iterable[Any], columns: Sequence[str]) -> Records:
    passages, chats, size = [], [], 0
    for number, row in enumerate(rows, 1):
        try:
            if (value := _value(row, columns)) is None:
                continue
            if isinstance(value, str):
                passages.append(value)
            else:
                chats.append(to_json(value))
                passages.append("\n\n".join(message["content"] for message in value["messages"]))
            if 0 < len(chats) < len(passages):
                raise InputError("the column mixes plain text and chat messages")
            size += len((chats or passages)[-1].encode())
        except (InputError, UnicodeEncodeError) as error:
            raise InputError(f"row {number:,}: {error}") from None
        _check_size(size)
    if not chats and not any(passages):
        raise InputError("has no row of text")
    return Records(columns, passages, chats)


def _value(row: Any, columns: Sequence[str]) -> str | Chat | None:
    """Return the words of a row, or its chat. Several columns follow one another."""
    if not isinstance(row, dict):
        row, columns = {"": row}, [""]
    if absent := [n for n in columns if n not in row and (columns is not _ALPACA or n != "input")]:
        raise InputError(f"has no {absent[0]!r}")
    cells = [cell for name in columns if (cell := _cell(row, name)) is not None]
    if not cells:
        return None
    if columns is _ALPACA:
        question = "\n\n".join(str(_cell(row, n)) for n in _ALPACA[:2] if _cell(row, n))
        turns = [*(_cell(row, "history") or ()), (question, _cell(row, "output"))]
        roles = ("user", "assistant")
        cells = [
            [{"role": r, "content": c} for turn in turns for r, c in zip(roles, turn, strict=False)]
        ]
    if all(isinstance(cell, str) for cell in cells):
        return "\n\n".join(filter(None, cells))
    messages = [message for cell in cells for message in as_chat(cell)["messages"]]
    if (system := _cell(row, "system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return as_chat(messages, _cell(row, "tools"))


def _cell(row: Mapping[str, Any], name: str) -> Any:
    value = row.get(name)
    if name.lower() in (*_CHAT_COLUMNS, "history") and isinstance(value, str) and value[:1] == "[":
        value = parse_json(value)
    if isinstance(value, np.ndarray):  # pandas' view of an Arrow list
        value = _drop_nulls(value)
    return None if value == [] or (isinstance(value, float) and np.isnan(value)) else value
