"""The type that llama.cpp wants for a key. It refuses a file that has another."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

import gguf

from workbench.core.errors import InputError
from workbench.ggufio.file import Keys
from workbench.ggufio.values import VALUE_TYPES, infer_type, parse_type

# A value for each kind of argument. An enum's member is also a whole number.
_SAMPLES = {"float": 1.0, "bool": True, "str": "a", "": gguf.PoolingType.MEAN}


def usual_type(keys: Keys, key: str) -> str | None:
    """Return the key's own type if llama.cpp accepts it; else the one that it wants, if known."""
    held, accepted = keys.type(key) if key in keys else None, _accepted(keys, key)
    return held if held in accepted or not accepted else accepted[0]


def type_for(keys: Keys, key: str, value: Any, given: str | None) -> str:
    accepted = _accepted(keys, key)
    if given:
        if (kind := parse_type(given)) not in accepted and accepted:
            raise InputError(f"llama.cpp needs {key} as {accepted[0]}, not {kind}")
        return kind
    kind = usual_type(keys, key) or infer_type(value)
    shaped = f"[{kind.strip('[]')}]" if isinstance(value, list) else kind.strip("[]")
    return shaped if shaped in accepted else kind


def _accepted(keys: Keys, key: str) -> list[str]:
    """List the types that llama.cpp accepts, usual one first. Numbers may come per layer."""
    general = key.replace(f"{keys.get('general.architecture')}.", "{arch}.", 1)
    if not (usual := _known_types().get(general)) or not general.startswith("{arch}"):
        return [usual] if usual else []
    if usual in ("u32", "[i32]"):
        return [usual, "u32", "[u32]", "[i32]", "[bool]"]
    return [usual, "f32", "[f32]"] if "f32" in usual else [usual]


@cache
def _known_types() -> dict[str, str]:
    """Return each key's type, by recording what `gguf`'s writer would write: it has no table."""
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
