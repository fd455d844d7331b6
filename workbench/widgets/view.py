"""The browser's side of an explorer: as a widget, and as HTML that needs no kernel."""

import html
import json
from importlib import resources
from typing import Any, NamedTuple

import anywidget
import traitlets

from workbench.core.display import PLAIN, in_order


def static(*names: str) -> str:
    folder = resources.files(__package__) / "static"
    return "".join((folder / name).read_text("utf-8") for name in names)


class Caption(NamedTuple):
    """A key `figure` with its unit, and `words` that go on from it."""

    figure: str
    words: str

    def __str__(self) -> str:
        return f"{self.figure} {self.words}"

    def html(self) -> str:
        figure, words = (html.escape(in_order(part)) for part in self)
        return f'<p class="wb-caption {PLAIN}"><strong>{figure}</strong> {words}</p>'


class View(anywidget.AnyWidget):  # type: ignore[misc]
    """Draws a `scene` with its `picks`. It sends a message on a click, never on pointing.

    Each message has a time, and `heard` is that of the last one which the `picks` take in.
    `shown` is what the picture is of: the `controls`, each as its id, a trait and a value, and the
    time of the last request that is `answered`. The browser dims it when that is out of date.
    """

    script, style_sheet = static("grid.js", "view.js"), static("view.css")
    _esm, _css = script + static("keys.js", "widget.js"), style_sheet
    scene = traitlets.Unicode().tag(sync=True)
    picks = traitlets.Dict().tag(sync=True)
    heard = traitlets.Int().tag(sync=True)
    shown: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)


def saved_html(view: View, caption: Caption, png: str) -> str:
    """Return HTML of the still picture, which the view replaces wherever scripts may run."""
    script = static("keys.js", "saved.js")
    if view.scene:
        data = f"{view.scene}, {json.dumps(view.picks)}".replace("<", r"\u003c")
        script += f"{view.script}renderSaved(saved, {data});"
    return (
        f'<div class="wb-saved"><style>{view.style_sheet}</style>'
        f"{caption.html()}"
        f'<img src="data:image/png;base64,{png}" alt="{html.escape(str(caption))}">'
        f"<script>(() => {{{script}}})();</script></div>"
    )
