"""Run an explorer's work in the background: debounced, with progress and a Stop button.

Stopping is cooperative. It takes effect at the next item of a `core.progress.progress` loop.
"""

import asyncio
import html
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import ipywidgets

from workbench.core import progress


class Superseded(BaseException):
    """Ends work whose result is out of date, since a control has moved again."""


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class _Worker:
    """One thread for all explorers, which leaves the kernel free to hear their controls."""

    def __init__(self, kernel: Any) -> None:
        self._pool = ThreadPoolExecutor(1)
        self.due: set[Work] = set()  # started, but still within their delay
        self._running: Work | None = None
        kernel.shell.events.register("pre_run_cell", self._finish)

    def submit(self, work: "Work", action: Callable[[], None]) -> None:
        if action is work.job:
            self.due.discard(work)
        self._pool.submit(self._run, work, action)

    def _run(self, work: "Work", action: Callable[[], None]) -> None:
        self._running = work
        try:
            action()  # if it is stopped, it has said so, and the future keeps the exception
        finally:
            self._running = None

    def _finish(self, _cell: object) -> None:
        """Make a cell wait for all work, whose model or file it may use. An interrupt stops it."""
        for work in [*self.due]:
            self.submit(work, work.job)
        last = self._pool.submit(lambda: None)
        while not last.done():
            try:
                wait([last])
            except KeyboardInterrupt:
                if running := self._running:
                    running.stop()


_worker_of = cache(_Worker)


class Work(ipywidgets.HBox):  # type: ignore[misc]
    """A line of progress, and a button to stop `job` or to go on with it."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.moves = self._begun = 0
        self.job, self._loop, self._stopping = job, _running_loop(), False
        self._worker = _worker_of(kernel) if (kernel := progress.kernel()) else None
        self._line, self.button = ipywidgets.HTML(), ipywidgets.Button(description="Stop")
        super().__init__([self.button, self._line])
        self.add_class("wb-work")
        self.button.on_click(lambda b: self.stop() if b.description == "Stop" else self.start(0))

    def start(self, seconds: float) -> None:
        """Run the job after `seconds`, in place of any run that is waiting or under way."""
        self.moves += 1
        if self._worker:
            self._worker.due.add(self)
        self.debounce(seconds, self.job)

    def stop(self) -> None:
        self._stopping = True
        self.show("stopping after this step...")

    def debounce(self, seconds: float, action: Callable[[], None]) -> None:
        """Run `action` on the worker after `seconds`, unless a control moves first."""
        move = self.moves
        loop = self._loop if self._loop and self._loop.is_running() else _running_loop()
        if loop is None:  # a script, where nothing queues up
            action()
            return

        def act() -> None:
            if move == self.moves:
                self.queue(action)

        loop.call_soon_threadsafe(loop.call_later, seconds, act)

    def queue(self, action: Callable[[], None]) -> None:
        """Run `action` on the worker, after any work that is under way."""
        if self._worker:
            self._worker.submit(self, action)
        else:
            action()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Show the progress of the loops in the block, and let the button or a move end them."""
        self._begun, self._stopping, self.button.description = self.moves, False, "Stop"
        self.show("")
        self.remove_class("wb-stopped").add_class("wb-working")
        try:
            with progress.watched(self):
                yield
        except KeyboardInterrupt:
            self.button.description, self._line.value = "Go on", ""
            self.add_class("wb-stopped")
            raise
        finally:
            self.remove_class("wb-working")

    def show(self, line: str) -> None:
        self._line.value = f"<pre>{html.escape(line or 'working...')}</pre>"

    def step(self) -> None:
        if self._begun != self.moves:
            raise Superseded
        if self._stopping:
            raise KeyboardInterrupt
