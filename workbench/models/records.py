"""The rows of a data set as passages or chats."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import MAX_TEXT_BYTES
from workbench.models.messages import Chat, as_chat, parse_json, to_json

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_ALPACA = ("instruction", "input", "output")
BESIDE_CHATS = ("system", "tools", "history")


@dataclass(frozen=True)
class Records:
    """The `columns` that were read, the words of each row and, if they are chats, each as JSON."""

    columns: Sequence[str]
    passages: list[str]
    chats: list[str]


def check_size(nbytes: int) -> None:
    if nbytes > MAX_TEXT_BYTES:
        raise InputError(f"holds more than the limit of {MAX_TEXT_BYTES:,} bytes of text")


def drop_nulls(value: Any) -> Any:
    """Drop the null fields with which Arrow pads each object of a list to match the others."""
    if isinstance(value, dict):
        return {k: drop_nulls(v) for k, v in value.items() if v is not None or k == "content"}
    return list(map(drop_nulls, value)) if isinstance(value, list | np.ndarray) else value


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
    return read_columns(rows, choose_columns(holds_text, columns) if holds_text else ())


def _is_message(row: Any) -> bool:
    return isinstance(row, dict) and ({"role", "content"} <= {*row} or {"from", "value"} <= {*row})


def _usual(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower() in ("text", *_CHAT_COLUMNS)]


def choose_columns(holds_text: Mapping[str, bool], columns: Sequence[str]) -> Sequence[str]:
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


def read_columns(rows: Iterable[Any], columns: Sequence[str]) -> Records:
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
        check_size(size)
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
        value = drop_nulls(value)
    return None if value == [] or (isinstance(value, float) and np.isnan(value)) else value
