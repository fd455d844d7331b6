"""A base for read-only mappings."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class ReadOnly(Mapping[K, V]):
    """A view of its `_entries`. Override `__getitem__` to make each value when it is asked for."""

    _entries: Mapping[K, Any]

    def __getitem__(self, key: K) -> V:
        value: V = self._entries[key]
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
