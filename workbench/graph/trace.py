"""Keeping and editing named values during a run. The names are llama.cpp's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Protocol

from torch import Tensor

from workbench.core.errors import InputError, no_match
from workbench.core.mapping import ReadOnly

Editor = Callable[[Tensor], Tensor]
Edits = tuple[tuple[str, Editor], ...]


class Traceable(Protocol):
    def __hash__(self) -> int: ...

    def trace_points(self) -> list[str]: ...


class Trace(ReadOnly[str, Tensor]):
    """The values that a run keeps: `model(tokens, trace=Trace("attn_gate_sigmoid"))`.

    A name without its `-N` means every layer that has it, and shell wildcards work. A kept value
    stays in memory; `kq_soft_max` is the large one, at 4 · heads · tokens² bytes a layer.
    """

    def __init__(self, *keep: str) -> None:
        self.keep = keep
        self._entries: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._entries:
            raise KeyError(str(no_match(list(self._entries), name, "the trace")))
        return self._entries[name]

    def layers(self, point: str) -> dict[int, Tensor]:
        """Return one point's values, by layer."""
        parts = ((*name.partition("-"), value) for name, value in self._entries.items())
        return {int(layer): value for name, _, layer, value in parts if name == point and layer}

    def __repr__(self) -> str:
        lines = [f"{name}: {list(value.shape)}" for name, value in self._entries.items()]
        return "\n".join(lines) or "an empty trace"


@lru_cache(maxsize=256)
def points_matching(config: Traceable, pattern: str) -> tuple[str, ...]:
    points = config.trace_points()
    found = tuple(p for p in points if fnmatchcase(p, pattern) or fnmatchcase(p, f"{pattern}-*"))
    if not found:
        raise no_match(points, pattern, "trace points")
    return found


@dataclass(frozen=True)
class Tap:
    """The hook that each named value passes through: it applies edits, then records the value."""

    editors: Mapping[str, list[Editor]]
    keep: frozenset[str]
    kept: dict[str, Tensor]
    suffix: str = ""
    layer: int = 0

    @classmethod
    def of(cls, config: Traceable, trace: Trace | None, edits: Edits = ()) -> "Tap":
        trace = Trace() if trace is None else trace
        trace._entries.clear()
        editors: dict[str, list[Editor]] = {}
        for pattern, editor in edits:
            for name in points_matching(config, pattern):
                editors.setdefault(name, []).append(editor)
        keep = (name for pattern in trace.keep for name in points_matching(config, pattern))
        return cls(editors, frozenset(keep), trace._entries)

    def at(self, layer: int) -> "Tap":
        return Tap(self.editors, self.keep, self.kept, f"-{layer}", layer)

    def wants(self, point: str) -> bool:
        return point + self.suffix in self.keep or point + self.suffix in self.editors

    def __call__(self, point: str, value: Tensor) -> Tensor:
        name = point + self.suffix
        for editor in self.editors.get(name, ()):
            edited = editor(value.clone())  # the copy makes editing in place safe
            if not isinstance(edited, Tensor) or edited.shape != value.shape:
                raise InputError(f"the edit of {name} must return a {list(value.shape)} tensor")
            value = edited.to(value)
        if name in self.keep:
            self.kept[name] = value
        return value
