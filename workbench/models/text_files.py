"""Files of text: plain, compressed, tables of rows, and folders of them."""

import csv
import io
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
from pyarrow import parquet

from workbench.core.errors import InputError, first_line, naming
from workbench.core.files import MAX_TEXT_BYTES, clean_text, read_bytes, reading
from workbench.core.progress import progress
from workbench.ggufio.header import MAGIC
from workbench.models.records import (
    BESIDE_CHATS,
    Records,
    check_size,
    choose_columns,
    drop_nulls,
    read_columns,
    read_rows,
)

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_ROWS_AT_ONCE = 256
_MOST_NULS = 3  # at the start of a text; an export may leave a few
_OF_A_SAVED_DATASET = ("dataset_info.json", "dataset_dict.json", "state.json")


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
            check_size(size := size + sum(map(len, records.chats or records.passages)))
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
        check_size(len(data))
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
            columns = choose_columns(
                {field.name: "string" in str(field.type) for field in schema}, columns
            )
            wanted = [name for name in schema.names if name in (*columns, *BESIDE_CHATS)]
            if path.suffix.lower() != ".arrow":
                batches = file.iter_batches(_ROWS_AT_ONCE, columns=wanted)
            rows = (row for batch in batches for row in batch.select(wanted).to_pylist())
            return read_columns(({k: drop_nulls(v) for k, v in r.items()} for r in rows), columns)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        kind = path.suffix[1:].title()
        raise InputError(f"cut short, corrupt or not {kind}: {first_line(error)}") from None
