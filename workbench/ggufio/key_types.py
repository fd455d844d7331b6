"""The type that llama.cpp wants for a key. It refuses a file that has another."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import gguf

from workbench.ggufio.values import VALUE_TYPES

# A value for each kind of argument. An enum's member is also a whole number.
_SAMPLES = {"float": 1.0, "bool": True, "str": "a", "": gguf.PoolingType.MEAN}


def wanted_type(key: str, architecture: str) -> str | None:
    """That of its value, or of its array's entries; None for a key that `gguf` does not know."""
    return _known_types().get(key.replace(f"{architecture}.", "{arch}.", 1))


@cache
def _known_types() -> dict[str, str]:
    """`gguf` has no table of them, so this notes what each method of its writer would write."""
    known: dict[str, str] = {}

    class Recorder(gguf.GGUFWriter):
        def add_key_value(self, key: str, val: Any, vtype: Any, sub_type: Any = None) -> None:
            is_array = vtype == gguf.GGUFValueType.ARRAY
            kind = (sub_type or gguf.GGUFValueType.get_type(val[0])) if is_array else vtype
            known[key] = f"[{VALUE_TYPES[kind]}]" if is_array else VALUE_TYPES[kind]

    for name, method in inspect.getmembers(Recorder(None, "{arch}"), inspect.ismethod):
        takes = [str(p.annotation) for p in inspect.signature(method).parameters.values()]
        if name.startswith("add_") and len(takes) == 1:
            first = takes[0].split("|")[0]
            sample = next(value for kind, value in _SAMPLES.items() if kind in first)
            with suppress(Exception):  # a few want something else, and write no plain key
                method([sample] if "[" in first else sample)
    return known
