"""One progress bar for terminals and notebooks."""

import time
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm.auto import tqdm

from workbench.core.errors import printable

T = TypeVar("T")

_QUIET_SECONDS = 1


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """Appears after a second, leaves nothing behind, and stays out of redirected output."""

    def __init__(self, *args: Any, delay: float = _QUIET_SECONDS, **options: Any) -> None:
        options.update(delay=delay, leave=False, disable=None)
        super().__init__(*args, **options)


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterator[T]:
    # In a notebook even an unseen bar is ten widgets that live on, so a quick loop gets none.
    total = len(items) if isinstance(items, Sized) else total
    rest, started = iter(items), time.monotonic()
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() - started > _QUIET_SECONDS:
            yield from Bar(rest, desc=printable(what), total=total, initial=done, delay=0)
