"""The types of a GGUF key's value, and their bytes. An array of T is spelled [T]."""

import json
import re
import struct
from typing import Any

import gguf
import numpy as np

from workbench.core.errors import InputError

_LONG_NAME = re.compile(r"(u|i|f)(?:int|nt|loat)(?=\d)")  # uint32 is u32, and float32 is f32
# In the order of their codes.
VALUE_TYPES = tuple(_LONG_NAME.sub(r"\1", kind.name.lower()) for kind in gguf.GGUFValueType)
LAYOUTS = {
    name: code for name, code in zip(VALUE_TYPES, "BbHhIif?..Qqd", strict=True) if code != "."
}
MAX_NESTING = 8

_INTEGERS = {"u32": (0, 2**32), "i32": (-(2**31), 2**31), "i64": (-(2**63), 2**63)}


def parse_type(name: str) -> str:
    """Return our spelling of a type's name.

    >>> parse_type("[UINT32]"), parse_type("str")
    ('[u32]', 'string')
    """
    spelled = _LONG_NAME.sub(r"\1", name.lower())
    spelled = re.sub(r"\bstr\b", "string", spelled)
    element, depth = spelled.strip("[]"), spelled.count("[")
    if (
        element not in (*LAYOUTS, "string")
        or spelled != "[" * depth + element + "]" * depth
        or depth > MAX_NESTING
    ):
        listed = ", ".join([*LAYOUTS, "string"])
        raise InputError(f"type must be one of {listed}, or an array such as [u32]; got {name!r}")
    return spelled


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return [plain(entry) for entry in value] if isinstance(value, list | tuple) else value


def infer_type(value: Any) -> str:
    """Return the type that llama.cpp most often wants for such a value.

    >>> [infer_type(value) for value in (7, -1, 0.5, [1, 2], [[True]])]
    ['u32', 'i32', 'f32', '[i32]', '[[bool]]']
    """
    depth, entries = 0, [value]
    while entries and all(isinstance(entry, list) for entry in entries):
        depth, entries = depth + 1, [inner for entry in entries for inner in entry]
    kinds = set(map(type, entries))
    if kinds == {int}:
        fitting = (
            n for n, (low, stop) in _INTEGERS.items() if low <= min(entries) and max(entries) < stop
        )
        name = next((n for n in fitting if n != "u32" or not depth), "u64")
    elif kinds in ({float}, {int, float}):
        name = "f32"
    elif kinds in ({bool}, {str}):
        name = "bool" if kinds == {bool} else "string"
    else:
        raise InputError(f"cannot tell the type of {value!r:.60}; give one")
    return parse_type("[" * depth + name + "]" * depth)


def parse_value(text: str, kind: str | None) -> Any:
    """Parse a typed value as JSON; keep the text if `kind` is string or it is no such value."""
    if kind == "string":
        return text
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
    return text if isinstance(value, dict | str | None) else value


def encode_string(text: str) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!r:.60} is not valid Unicode") from None
    return struct.pack("<Q", len(data)) + data


def encode_key(name: str, kind: str, value: Any) -> bytes:
    try:
        return encode_string(name) + _code(kind) + _encode(kind, value)
    except (TypeError, struct.error, OverflowError):
        raise InputError(f"{name}: {value!r:.60} is not a valid {kind}") from None


def _code(kind: str) -> bytes:
    return struct.pack("<I", VALUE_TYPES.index("array" if kind.startswith("[") else kind))


def _encode(kind: str, value: Any) -> bytes:
    if kind.startswith("[") and isinstance(value, list):
        entries = [_encode(kind[1:-1], entry) for entry in value]
        return b"".join([_code(kind[1:-1]), struct.pack("<Q", len(value)), *entries])
    if kind == "string" and isinstance(value, str):
        return encode_string(value)
    # struct would take any value as a bool, and a bool as a number.
    if kind not in LAYOUTS or (value not in (0, 1) if kind == "bool" else isinstance(value, bool)):
        raise TypeError
    return struct.pack(f"<{LAYOUTS[kind]}", value)
