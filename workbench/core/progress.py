"""One progress bar for terminals and notebooks."""

import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")

_QUIET_SECONDS = 1


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """Appears after a second, leaves nothing behind, and stays out of redirected output."""

    def __init__(self, *args: Any, delay: float = _QUIET_SECONDS, **options: Any) -> None:
        options.update(delay=delay, leave=False, disable=None)
        super().__init__(*args, **options)


@dataclass
class _Job:
    """One bar, of which each named loop has a span. `step` is that of the item in hand."""

    bar: Bar
    spans: Mapping[str, tuple[float, float]]
    step: tuple[float, float] | None = None

    def follow(self, items: Iterable[T], what: str, total: int | None) -> Iterator[T]:
        outer = self.step
        start, stop = self.spans.get(what) or outer or (0, 0)
        if what in self.spans:
            self.bar.set_description_str(what, refresh=False)
        try:
            for done, item in enumerate(items):
                width = (stop - start) / total if total else 0
                self.step = step = start + done * width, start + (done + 1) * width
                yield item
                self.bar.update(max(step[1] - self.bar.n, 0))
        finally:
            self.step = outer


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def whole_job(seconds: Mapping[str, float]) -> Iterator[None]:
    """Inside this, loops share one bar. Those named here fill it, each by its expected time."""
    edges = [0.0, *accumulate(seconds.values())]
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
    with Bar(total=edges[-1] * (1 + 1e-6), bar_format=layout, smoothing=0) as bar:
        token = _job.set(_Job(bar, dict(zip(seconds, pairwise(edges), strict=True))))
        try:
            yield
        finally:
            _job.reset(token)


def progress(items: Iterable[T], what: str, total: int | None = None) -> Generator[T]:
    total = len(items) if isinstance(items, Sized) else total
    if job := _job.get():
        yield from job.follow(items, what, total)
        return
    # In a notebook even an unseen bar is ten widgets that live on, so a quick loop gets none.
    rest, started = iter(items), time.monotonic()
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - started > _QUIET_SECONDS:
            yield from Bar(rest, desc=what, total=total, initial=done, delay=0)
