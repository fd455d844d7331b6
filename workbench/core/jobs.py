"""Running independent jobs here, or on any `concurrent.futures` executor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from workbench.core.progress import progress

T = TypeVar("T")

_IN_FLIGHT = 64  # each job holds a matrix, so not all are handed over at once


def run_jobs(
    work: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    total: int | None,
    what: str,
    executor: Executor | None,
) -> Iterable[T]:
    """`work(*job)` for each job, in order."""
    results = (work(*job) for job in jobs) if executor is None else _on(executor, work, jobs)
    return progress(results, what, total)


def _on(executor: Executor, work: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    waiting: deque[Future[T]] = deque()
    try:
        for job in jobs:
            waiting.append(executor.submit(work, *job))
            if len(waiting) == _IN_FLIGHT:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
