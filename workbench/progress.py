"""One progress bar for terminals and notebooks."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


class Bar(tqdm):  # type: ignore[type-arg]  # generic only in its stubs
    """Appears after a second, leaves nothing behind, and stays out of redirected output."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=1, leave=False, disable=None)
        super().__init__(*args, **options)


def progress(items: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    return Bar(items, desc=what, total=total)
