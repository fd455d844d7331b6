"""The base class of the explorers: controls above one picture."""

import base64
import io
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import IPython
import ipywidgets
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from workbench.core import display
from workbench.core.errors import InputError, check_choice
from workbench.core.files import StrPath, atomic_file
from workbench.plots import style
from workbench.plots.panels import draw_scene
from workbench.plots.scene import Scene
from workbench.widgets.saving import SaveRow
from workbench.widgets.view import Caption, View, saved_html, to_json
from workbench.widgets.work import Superseded, Work

_SETTLE_SECONDS, _TYPING_SECONDS, _SAVING_SECONDS = 0.02, 0.35, 0.5

Values = Mapping[str, Any]

# ipywidgets keeps every widget alive until it is closed, and an explorer may hold a model.
_made_by_cell: dict[str, tuple[int, list["Explorer"]]] = {}


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """`controls` are its widgets by name. `table()`, `figure()` and `save()` give what it shows.

    The live view draws the controls named in `picks` itself, so that they work with no kernel.
    `beside` holds widgets that follow a control, and set nothing of the picture.
    """

    _View = View

    def __init__(
        self,
        controls: Mapping[str, Any],
        *,
        picks: Collection[str] = (),
        beside: Mapping[str, Any] | None = None,
    ) -> None:
        self.controls, self._picks = controls, picks
        row = []
        for name, control in controls.items():
            control.description = name
            if name in picks:
                control.layout.display = "none"
            row += [control, *([beside[name]] if beside and name in beside else [])]
        self.image = ipywidgets.Image(format="png", layout={"max_width": "100%", "width": "1000px"})
        self.status, self._heading = ipywidgets.HTML(), ipywidgets.HTML()
        self._answered = 0
        self._live, self._work = self._View(), Work(self.refresh)
        self._lock = threading.RLock()  # in a kernel, the work has a thread of its own
        self._shown: Values | None = None  # None while the picture is out of date
        self._sent: tuple[Hashable] | None = None
        self._copies: list[Any] = []
        self._fit_controls(self._values())
        self._draw(self._values())  # a wrong set-up should fail the cell, not hide in the status
        self._live.shown = self._state()
        if self._live.scene:
            self.image.layout.display = "none"
        picture = ipywidgets.VBox([self._heading, self._live, self.image]).add_class("wb-picture")
        top = ipywidgets.HBox(row, layout={"flex_flow": "row wrap"})
        self._exports = {
            "figure": self._export_row("figure", ".png", ".svg", ".pdf"),
            "numbers": self._export_row("numbers", ".csv"),
        }
        bottom = ipywidgets.HBox([*self._exports.values()], layout={"flex_flow": "row wrap"})
        super().__init__([top, self._work, self.status, picture, bottom])
        self.add_class("wb-explorer")
        for control in controls.values():
            control.observe(self._moved, "value")
        self._live.on_msg(self._heard)
        self._retire_earlier_runs()

    def _fit_controls(self, values: Values) -> None:
        """Adjust the controls whose range depends on another's value."""

    def _caption(self, values: Values) -> Caption:
        """Return the key figure, and what it means."""
        raise NotImplementedError

    def _view(self, values: Values) -> Scene | None:
        """Return the scene, for both the browser and the still picture. Or override `_plot`."""
        return None

    def _view_json(self, values: Values) -> str:
        """Return what the browser draws, or "" for it to show the still picture."""
        return to_json(scene) if (scene := self._view(values)) else ""

    def _view_key(self, values: Values) -> Hashable:
        """Return what the view depends on: it is sent again only when this changes."""
        return tuple(value for name, value in values.items() if name not in self._picks)

    def _plot(self, figure: Figure, values: Values) -> None:
        """Draw the still picture."""
        scene = self._view(values)
        assert scene
        draw_scene(figure, scene, {name: values[name] for name in self._picks})
        style.headline(figure, self._caption(values))

    def _write_files(self, values: Values) -> None:
        """Bring files up to date, once the picture is."""

    @property
    def caption(self) -> Caption:
        """The key figure of the current setting, and what it means."""
        with self._lock:
            return self._caption(self._values())

    def table(self) -> pd.DataFrame:
        """Return the numbers of the current setting."""
        raise NotImplementedError

    def figure(self) -> Figure:
        """Return a new figure of the current setting."""
        with self._lock:
            self._plot(figure := Figure(), self._values())
            return figure

    def save(self, path: StrPath) -> None:
        """Save the figure as .svg, .png or .pdf, or its numbers as .csv."""
        suffix = Path(path).suffix.lower()
        check_choice(f"{path}: the suffix", suffix, (".svg", ".png", ".pdf", ".csv"))
        _write(self.table() if suffix == ".csv" else self.figure(), path)

    def _export_row(self, what: str, ending: str, *others: str) -> SaveRow:
        def clicked(name: str) -> None:
            row.say("Saving...")
            self._work.queue(partial(self._export, what, name, self._values()))

        stem = type(self).__name__.removesuffix("Explorer").lower() or "explorer"
        row = SaveRow(f"Save {what}", stem + ending, clicked, *others)
        row.name.description, row.name.layout.width = what, "240px"
        return row

    def _export(self, what: str, name: str, values: Values) -> None:
        """Save the figure or the numbers of the setting at the click, or say why not."""
        row = self._exports[what]
        try:
            with self._lock:
                row.target(name)
                if values != self._shown:  # the click came before the picture
                    self.refresh()
                made = self.figure if what == "figure" else self.table
                content = made() if values == self._shown else None
                if values != self._values():
                    raise InputError("a control has moved since the click")
                if content is None:
                    raise InputError("the picture does not match its controls")
                _write(content, path := row.target(name))  # meanwhile, such a file may have come
            row.wrote(path)
            row.say(f"Saved {path.name}.")
        except (Exception, KeyboardInterrupt) as error:  # or it would vanish into a log
            row.say(f"Not saved: {str(error) or 'stopped'}.")

    def refresh(self) -> None:
        """Catch up with the controls now. An error appears above the picture."""
        with self._lock:
            if not self.comm:  # closed while its work was waiting
                return
            try:
                self._fit_controls(self._values())
                with self._work.watching():
                    state, values = self._state(), self._values()
                    if values != self._shown:
                        self._draw_anew(values)
                    self._live.shown = state
                    self._write_files(values)
            except Superseded:
                pass
            except KeyboardInterrupt:
                self._say("Stopped." + " The picture is of an earlier setting." * (not self._shown))
                raise
            except Exception as error:  # raised from a callback, it would vanish into a log
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                what = "No file is written" if self._shown else "The picture is not updated"
                self._say(f"{what}. {kind}{error}")
            else:
                self.status.value = ""
                if self._copies:
                    self._work.debounce(_SAVING_SECONDS, self._update_copies)

    def close(self) -> None:
        if self.comm:
            self._work.moves += 1
            self._live.on_msg(self._heard, remove=True)
            _close_parts(self)
        super().close()

    def _say(self, message: str) -> None:
        self.status.value = display.paragraph(message)

    def _values(self) -> Values:
        return {name: control.value for name, control in self.controls.items()}

    def _inputs(self) -> list[Any]:
        """Return the widgets whose moves need the kernel."""
        controls = (control for name, control in self.controls.items() if name not in self._picks)
        return [leaf for control in controls for leaf in _leaves(control)]

    def _state(self) -> dict[str, Any]:
        traits = ((w, "index" if w.has_trait("index") else "value") for w in self._inputs())
        controls = [[widget.model_id, trait, getattr(widget, trait)] for widget, trait in traits]
        return {"controls": controls, "answered": self._answered}

    def _heard(self, _view: View, message: Mapping[str, Any], _buffers: object) -> None:
        self._picked(message)
        self._answered = max(self._answered, message["at"])
        self._work.start(_SETTLE_SECONDS)

    def _picked(self, message: Mapping[str, Any]) -> None:
        for name, value in message["picks"].items():
            if name in self._picks:
                self.controls[name].value = value
                self._fit_controls(self._values())

    def _moved(self, change: Any) -> None:
        typed = isinstance(change.owner, ipywidgets.Text | ipywidgets.Textarea)
        self._work.start(_TYPING_SECONDS if typed else _SETTLE_SECONDS)

    def _draw_anew(self, values: Values) -> None:
        try:
            self._draw(values)
        except BaseException:  # the picture may be half changed
            self._shown = self._live.shown = None
            raise

    def _draw(self, values: Values) -> None:
        caption = self._caption(values)
        with self._live.hold_sync():
            if self._sent != (key := (self._view_key(values),)):
                self._live.scene, self._sent = self._view_json(values), key
            self._live.heard = self._answered
            now = self._values()  # `values` would undo a pick made meanwhile
            self._live.picks = {name: now[name] for name in self._picks}
        self._heading.value = caption.html()
        self.image.value = b"" if self._live.scene else _png(self._render(values))
        self._shown, self._last_drawn = values, (values, caption)

    def _render(self, values: Values) -> FigureCanvasAgg:
        canvas = FigureCanvasAgg(Figure(dpi=100))  # pyplot would keep every figure
        self._plot(canvas.figure, values)
        canvas.draw()
        return canvas

    def _retire_earlier_runs(self) -> None:
        shell = IPython.get_ipython()
        cell = hasattr(shell, "kernel") and shell.get_parent().get("metadata", {}).get("cellId")
        if not cell:
            return
        run, explorers = _made_by_cell.get(cell, (0, []))
        while run != shell.execution_count and explorers:
            explorers.pop().close()
        _made_by_cell[cell] = shell.execution_count, [*explorers, self]

    def _copy(self) -> dict[str, Any]:
        """Return what is shown, as an output that needs no kernel."""
        values, caption = self._last_drawn
        png = base64.b64encode(self.image.value or _png(self._render(values))).decode()
        markup = saved_html(self._live, caption, png)
        return {"text/html": markup, "image/png": png, "text/plain": str(caption)}

    def _update_copies(self) -> None:
        if self._shown == self._values():  # or else work is under way, and will call this again
            copy = self._copy()
            for output in self._copies:
                output.update(copy, raw=True, metadata={"alt": copy["text/plain"]})

    def _ipython_display_(self) -> None:
        """Display the widget, and a copy that takes its place once the kernel is gone."""
        self.refresh()
        show = IPython.display.display
        show(super()._repr_mimebundle_(), raw=True)
        alt = (copy := self._copy())["text/plain"]
        self._copies.append(show(copy, raw=True, metadata={"alt": alt}, display_id=True))

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        self.refresh()
        return {**self._copy(), **super()._repr_mimebundle_(**options)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: run this cell to get its controls>"


def _write(content: pd.DataFrame | Figure, path: StrPath) -> None:
    if isinstance(content, pd.DataFrame):
        display.write_csv(content, path)
        return
    with atomic_file(path) as file:
        content.savefig(file, format=Path(path).suffix.lower()[1:])


def _png(canvas: FigureCanvasAgg) -> bytes:
    picture = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
    picture.convert("RGB").save(png := io.BytesIO(), "png", compress_level=1)
    return png.getvalue()


def _leaves(widget: Any) -> Iterator[Any]:
    if not hasattr(widget, "children"):
        yield widget
    for child in getattr(widget, "children", ()):
        yield from _leaves(child)


def _close_parts(widget: Any) -> None:
    for child in getattr(widget, "children", ()):
        _close_parts(child)
        child.unobserve_all()
        child.close()
    for part in filter(None, (getattr(widget, "style", None), widget.layout)):
        part.close()
