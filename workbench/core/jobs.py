"""Running independent jobs here, or on any `concurrent.futures` executor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

from workbench import __version__
from workbench.core.errors import InputError, first_line
from workbench.core.progress import progress

T = TypeVar("T")

_WORKER_SECONDS = 30  # for a cluster that is still starting


@contextmanager
def threads(count: int) -> Iterator[Executor | None]:
    """For compiled work. Each thread has a core, so numpy's products start no more of them."""
    if count < 2:
        yield None
        return
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(count) as pool:
        yield pool


@contextmanager
def dask_cluster(address: str | None) -> Iterator[Executor | None]:
    """An executor on a Dask cluster, once its workers are known to have this package's version."""
    if address is None:
        yield None
        return
    try:
        from distributed import Client

        client: Any = Client(address)
    except (ImportError, OSError, ValueError) as error:
        raise InputError(f"--scheduler {address} (the dask extra): {first_line(error)}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError:
            raise InputError(f"--scheduler {address}: the cluster has no workers") from None
        # A lambda travels by value, so a worker can run it without the package.
        versions = client.run(lambda: __import__("workbench").__version__, on_error="return")
        for worker, version in versions.items():
            if version != __version__:
                raise InputError(
                    f"--scheduler {address}: worker {worker} needs workbench {__version__}, "
                    f"but answers: {version}"
                )
        yield client.get_executor(pure=False)


def run_jobs(
    work: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    total: int | None,
    what: str,
    executor: Executor | None,
    salvage: Callable[[T], object] = lambda _: None,
    in_flight: int = 64,  # each job holds a matrix, so not all are handed over at once
) -> Iterable[T]:
    """`work(*job)` for each job, in order. On a stop, `salvage` gets what finished ahead."""
    if executor is None:
        return progress((work(*job) for job in jobs), what, total)
    return progress(_on(executor, work, jobs, salvage, in_flight), what, total)


def _on(
    executor: Executor,
    work: Callable[..., T],
    jobs: Iterable[tuple[Any, ...]],
    salvage: Callable[[T], object],
    in_flight: int,
) -> Iterator[T]:
    waiting: deque[Future[T]] = deque()
    try:
        for job in jobs:
            waiting.append(executor.submit(work, *job))
            if len(waiting) == in_flight:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
        for future in waiting:
            if future.done() and not future.cancelled() and future.exception() is None:
                salvage(future.result())
