"""Typed reading of a config.json, or of a GGUF file's keys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.core.errors import InputError, check_count, warn

MAX_LAYERS = 1000
_REQUIRED: Any = object()
_KINDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list: "a list",
}


@dataclass(frozen=True)
class TypedKeys:
    """Keys whose values are checked for their type as they are read. A null counts as absent."""

    values: Mapping[str, Any]

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        return _typed(key, self.values.get(key), kind, default)

    def size(self, key: str, default: int = _REQUIRED) -> int:
        size: int = self.get(key, int, default)
        check_count(key, size)
        return size

    def layer_count(self, key: str) -> int:
        count: int = self.get(key, int)
        if not 1 <= count <= MAX_LAYERS:
            raise InputError(f"{key} is {count:,}; the limit is 1 to {MAX_LAYERS:,} layers")
        return count

    def per_layer(self, key: str, kind: type, count: int, default: Any = _REQUIRED) -> list[Any]:
        """Read one value for all layers, or a list. Entries past `count` are for MTP layers."""
        value = self.values.get(key)
        listed = value if isinstance(value, list) else [value] * count
        if len(listed) < count:
            raise InputError(f"{key} has {len(listed)} entries for {count} layers")
        return [_typed(key, entry, kind, default) for entry in listed[:count]]

    def refuse_unless(self, key: str, *supported: object) -> None:
        value = self.values.get(key)
        if value is not None and value not in supported:
            raise InputError(f"{key} = {value!r} is not implemented")

    def assumed(self, key: str, kind: type, default: Any) -> Any:
        """Read a key, and warn if it is missing: llama.cpp then assumes a `default` too."""
        if self.values.get(key) is None:
            warn(f"{key} is missing, so {default} is assumed, as llama.cpp does")
        return self.get(key, kind, default)


def _typed(key: str, value: Any, kind: type, default: Any) -> Any:
    if value is None:
        if default is _REQUIRED:
            raise InputError(f"{key} is missing")
        return default
    if kind is float and type(value) in (int, float) and abs(value) < 1e300:  # so not NaN either
        return float(value)
    if kind is bool and value in (0, 1):
        return bool(value)
    if type(value) is not kind or kind is float:
        raise InputError(f"{key} must be {_KINDS.get(kind, 'an object')}; got {value!r:.60}")
    return value
