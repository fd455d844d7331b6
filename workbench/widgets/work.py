"""Work that a control sets off: it waits for the hand to rest, shows progress, and can be stopped.

It runs on the kernel's main thread, so it never overlaps a cell, and an interrupt reaches it.
"""

import _thread
import asyncio
import html
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ipywidgets

from workbench.core import progress


class Superseded(BaseException):
    """A control moved again, so nobody wants the result in hand."""


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Work(ipywidgets.HBox):  # type: ignore[misc]
    """A line of progress, and a button to stop `job` or to go on with it."""

    def __init__(self, job: Callable[[], None]) -> None:
        self.moves = self._begun = 0
        self._job, self._loop, self._busy = job, _running_loop(), False
        self._line, self._button = ipywidgets.HTML(), ipywidgets.Button(description="Stop")
        super().__init__([self._button, self._line])
        self.add_class("wb-work")
        self._button.on_click(self._clicked)

    def start(self, seconds: float) -> None:
        self.moves += 1
        self.when_still(seconds, self._run)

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

    def step(self) -> None:
        if self._begun != self.moves:
            raise Superseded

    def _clicked(self, _button: object) -> None:
        if self._busy:
            _thread.interrupt_main()
        else:
            self.start(0)

    def _run(self) -> None:
        kernel = progress.kernel()
        if not kernel or threading.current_thread() is not threading.main_thread():
            self._job()
            return

        def announce(state: str) -> None:
            kernel.session.send(kernel.iopub_socket, "status", {"execution_state": state})

        # Between cells a kernel ignores interrupts, and says that it is idle.
        announce("busy")
        ignoring = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self._busy = True
            self._job()
        except KeyboardInterrupt:
            pass  # the explorer has said so, and it would end the kernel's loop
        finally:
            self._busy = False
            signal.signal(signal.SIGINT, ignoring)
            announce("idle")
