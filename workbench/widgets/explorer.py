"""Controls above one picture: what every explorer shares."""

import asyncio
import base64
import io
import threading
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import ipywidgets
import pandas as pd
from IPython import get_ipython
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from workbench.core import display
from workbench.core.errors import InputError, check_choice
from workbench.core.files import StrPath, atomic_file

_SETTLE_SECONDS = 0.02

Values = Mapping[str, Any]

# ipywidgets keeps every widget alive until it is closed, and an explorer may hold a model.
_made_by_cell: dict[str, tuple[int, list["Explorer"]]] = {}


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """`controls` are its widgets by name. `table()`, `figure()` and `save()` give what it shows."""

    def __init__(self, controls: Mapping[str, Any]) -> None:
        self.controls = controls
        for name, control in controls.items():
            control.description = name
        self.image = ipywidgets.Image(format="png", layout={"max_width": "100%", "width": "1000px"})
        self.status = ipywidgets.HTML()
        self._lock = threading.RLock()  # JupyterLab may send events on a thread of their own
        self._moves = 0
        self._shown: Values | None = None
        self._backdrop: tuple[Hashable, FigureCanvasAgg, Any] | None = None
        self._fit_controls(self._values())
        self._draw(self._values())  # a wrong set-up should fail the cell, not hide in the status
        row = ipywidgets.HBox(list(controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([row, self.status, self.image])
        for control in controls.values():
            control.observe(self._moved, "value")
        self._retire_earlier_runs()

    def _fit_controls(self, values: Values) -> None:
        """Adjust the controls whose range depends on another's value."""

    def _backdrop_key(self, values: Values) -> Hashable:
        """The backdrop is redrawn only when this changes; by default, at every move."""
        return tuple(values.values())

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        raise NotImplementedError

    def _draw_marks(self, figure: Figure, values: Values) -> list[Artist]:
        """Add what changes with every move, and return it."""
        return []

    def table(self) -> pd.DataFrame:
        """The numbers of the current setting."""
        raise NotImplementedError

    def figure(self) -> Figure:
        """A new figure of the current setting."""
        with self._lock:
            figure, values = Figure(), self._values()
            self._draw_backdrop(figure, values)
            self._draw_marks(figure, values)
            return figure

    def save(self, path: StrPath) -> None:
        """Save the figure as .svg, .png or .pdf, or its numbers as .csv."""
        suffix = Path(path).suffix.lower()
        check_choice(f"{path}: the suffix", suffix, (".svg", ".png", ".pdf", ".csv"))
        if suffix == ".csv":
            display.write_csv(self.table(), path)
            return
        with atomic_file(path) as file:
            self.figure().savefig(file, format=suffix[1:])

    def refresh(self) -> None:
        """Catch up with the controls now. An error appears above the picture."""
        with self._lock:
            try:
                self._fit_controls(self._values())
                if (values := self._values()) != self._shown:
                    self._draw(values)
                self.status.value = ""
            except Exception as error:  # raised from a callback, it would vanish into a log
                self._shown = self._backdrop = None
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                self.status.value = display.paragraph(f"The picture is not updated. {kind}{error}")

    def close(self) -> None:
        if self.comm:
            _close_parts(self)
        super().close()

    def _values(self) -> Values:
        return {name: control.value for name, control in self.controls.items()}

    def _moved(self, _change: object) -> None:
        self._moves += 1
        move = self._moves
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # a script, where nothing queues up
            self.refresh()
        else:
            loop.call_later(
                _SETTLE_SECONDS, lambda: self.refresh() if move == self._moves else None
            )

    def _draw(self, values: Values) -> None:
        key = self._backdrop_key(values)
        if self._backdrop is None or self._backdrop[0] != key:
            canvas = FigureCanvasAgg(Figure(dpi=100))  # pyplot would keep every figure
            self._draw_backdrop(canvas.figure, values)
            canvas.draw()
            self._backdrop = key, canvas, canvas.copy_from_bbox(canvas.figure.bbox)
        _, canvas, pixels = self._backdrop
        canvas.restore_region(pixels)
        for artist in self._draw_marks(canvas.figure, values):
            canvas.figure.draw_artist(artist)
            artist.remove()
        picture = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        png = io.BytesIO()
        picture.convert("RGB").save(png, "png", compress_level=1)
        self.image.value, self._shown = png.getvalue(), values

    def _retire_earlier_runs(self) -> None:
        shell = get_ipython()
        cell = hasattr(shell, "kernel") and shell.get_parent().get("metadata", {}).get("cellId")
        if not cell:
            return
        run, explorers = _made_by_cell.get(cell, (0, []))
        while run != shell.execution_count and explorers:
            explorers.pop().close()
        _made_by_cell[cell] = shell.execution_count, [*explorers, self]

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Adds the picture, so that a saved notebook reads without a kernel."""
        self.refresh()
        png = base64.b64encode(self.image.value).decode()
        return {**super()._repr_mimebundle_(**options), "image/png": png}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell to get its controls>"


def _close_parts(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close_parts(child)
        child.unobserve_all()
        child.close()
    for part in filter(None, (getattr(widget, "style", None), widget.layout)):
        part.close()
