"""One progress bar for terminals and notebooks."""

import io
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from tqdm.asyncio import tqdm

T = TypeVar("T")

_QUIET_SECONDS, _LINE_WIDTH = 1, 80


class Watcher(Protocol):
    """Takes the place of the screen, for work that a control set off."""

    def show(self, line: str) -> None: ...

    def step(self) -> None:
        """Called before each item of each loop. It may raise, to end the work."""


_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


class _NotebookLine:
    """Plain text that is rewritten. A widget would reopen as "model not found"."""

    def __init__(self) -> None:
        self._output: Any = None

    def show(self, line: str) -> None:
        if self._output:
            self._output.update({"text/plain": line}, raw=True)
        elif line:
            display = sys.modules["IPython.display"].display
            self._output = display({"text/plain": line}, raw=True, display_id=True)


def kernel() -> Any:
    """The Jupyter kernel that this runs in, if any."""
    ipython = sys.modules.get("IPython")  # too slow to import for a terminal's sake
    return getattr(ipython and ipython.get_ipython(), "kernel", None)


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """Appears after a second, leaves nothing behind, and stays out of redirected output."""

    def __init__(self, *args: Any, delay: float = _QUIET_SECONDS, **options: Any) -> None:
        self._line = _watcher.get() or (_NotebookLine() if kernel() else None)
        options.update(delay=delay, leave=False, disable=None)
        if self._line:
            options.update(file=io.StringIO(), disable=False, ncols=_LINE_WIDTH, ascii=False)
            options.update(mininterval=0.25)
        super().__init__(*args, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None and self.delay:
            if self.format_dict["elapsed"] < self.delay:  # tqdm's `refresh` would not wait
                return False
            self.delay = 0  # or `close` may take it for never shown, and leave it there
        if not self._line:
            return super().display(msg, pos)
        self._line.show(str(self) if msg is None else msg)
        return True


def progress(items: Iterable[T], what: str, total: int | None = None) -> Generator[T]:
    total = len(items) if isinstance(items, Sized) else total
    if watcher := _watcher.get():
        items = _stepped(items, watcher)
    # Most loops are quick, and making a bar costs more than they do.
    rest, started = iter(items), time.monotonic()
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - started > _QUIET_SECONDS:
            yield from Bar(rest, desc=what, total=total, initial=done, delay=0)


def _stepped(items: Iterable[T], watcher: Watcher) -> Iterator[T]:
    for item in items:
        watcher.step()
        yield item
