"""Work that a control sets off: it waits for a still hand, shows progress, and can be stopped."""

import asyncio
import ctypes
import html
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import ipywidgets

from workbench.core import progress


class Superseded(BaseException):
    """A control moved again, so nobody wants the result in hand."""


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class _Worker:
    """One thread for all explorers, which leaves the kernel free to hear their controls.

    It stands in for the kernel: it says that it is busy, takes interrupts, and cells wait for it.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._pool = kernel, ThreadPoolExecutor(1)
        self._thread: int | None = None
        self._cell_waits = False
        self.due: set[Callable[[], None]] = set()  # jobs that wait for a still hand
        kernel.shell.events.register("pre_run_cell", self._finish)

    def submit(self, job: Callable[[], None]) -> None:
        if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as it is between cells
            signal.signal(signal.SIGINT, lambda *_: self.interrupt())
        self.due.discard(job)
        self._pool.submit(self._run, job)

    def interrupt(self) -> None:
        if thread := self._thread:
            error = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)

    def announce(self) -> None:
        if not self._cell_waits:
            state = {"execution_state": "busy" if self._thread else "idle"}
            self._kernel.session.send(self._kernel.iopub_socket, "status", state)

    def _run(self, job: Callable[[], None]) -> None:
        with suppress(KeyboardInterrupt):  # the explorer has said that it stopped
            try:
                self._thread = threading.get_ident()
                self.announce()
                job()
            finally:
                self._thread = None
        self.announce()

    def _finish(self, _cell: object) -> None:
        """A cell may use the very model or encoder that the work does, or the file it writes."""
        self._cell_waits = True
        for job in [*self.due]:
            self.submit(job)
        last = self._pool.submit(lambda: None)
        while not last.done():
            try:
                last.result()
            except KeyboardInterrupt:
                self.interrupt()
        self._cell_waits = False


_worker_of = cache(_Worker)


class Work(ipywidgets.HBox):  # type: ignore[misc]
    """A line of progress, and a button to stop `job` or to go on with it."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.moves = self._begun = 0
        self._job, self._loop = job, _running_loop()
        self._worker = _worker_of(kernel) if (kernel := progress.kernel()) else None
        self._line, self._button = ipywidgets.HTML(), ipywidgets.Button(description="Stop")
        super().__init__([self._button, self._line])
        self.add_class("wb-work")
        self._button.on_click(self._clicked)

    def start(self, seconds: float) -> None:
        self.moves += 1
        if self._worker:
            self._worker.due.add(self._job)
        self.when_still(seconds, self._submit)

    def when_still(self, seconds: float, action: Callable[[], None]) -> None:
        """Act after `seconds`, unless a control moves first."""
        move = self.moves
        loop = self._loop if self._loop and self._loop.is_running() else _running_loop()
        if loop is None:  # a script, where nothing queues up
            action()
            return

        def act() -> None:
            if move == self.moves:
                action()

        loop.call_soon_threadsafe(loop.call_later, seconds, act)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._begun, self._button.description = self.moves, "Stop"
        self.show("")
        self.remove_class("wb-stopped").add_class("wb-working")
        try:
            with progress.watched(self):
                yield
        except KeyboardInterrupt:
            self._button.description, self._line.value = "Go on", ""
            self.add_class("wb-stopped")
            raise
        finally:
            self.remove_class("wb-working")

    def show(self, line: str) -> None:
        self._line.value = f"<pre>{html.escape(line or 'working...')}</pre>"
        if line and self._worker and threading.current_thread() is not threading.main_thread():
            self._worker.announce()  # the kernel says "idle" after each message that it hears

    def step(self) -> None:
        if self._begun != self.moves:
            raise Superseded

    def _submit(self) -> None:
        if self._worker:
            self._worker.submit(self._job)
        else:
            self._job()

    def _clicked(self, button: Any) -> None:
        if button.description != "Stop":
            self.start(0)
        elif self._worker:
            self._worker.interrupt()
