"""The browser's side of an explorer: as a widget, and as HTML that needs no kernel."""

import html
import json
from importlib import resources
from typing import NamedTuple

import anywidget
import traitlets

from workbench.core.display import PLAIN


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
        figure, words = map(html.escape, self)
        return f'<p class="wb-caption {PLAIN}"><strong>{figure}</strong> {words}</p>'


class View(anywidget.AnyWidget):  # type: ignore[misc]
    """`scene` and `picks` go to the browser. `picked` comes back on a click, never on pointing."""

    script, style_sheet = static("grid.js", "view.js"), static("view.css")
    _esm, _css = script + "export default { render: renderWidget };\n", style_sheet
    scene = traitlets.Unicode().tag(sync=True)
    picks = traitlets.Dict().tag(sync=True)
    picked = traitlets.Dict().tag(sync=True)


def saved_html(view: View, caption: Caption | None, png: str, alt: str) -> str:
    """The still picture, which the view replaces wherever scripts may run."""
    script = static("saved.js")
    if view.scene:
        data = f"{view.scene}, {json.dumps(view.picks)}".replace("<", r"\u003c")
        script += f"{view.script}renderSaved(saved, {data});"
    return (
        f'<div class="wb-saved"><style>{view.style_sheet}</style>'
        f"{caption.html() if caption else ''}"
        f'<img src="data:image/png;base64,{png}" alt="{html.escape(alt)}">'
        f"<script>(() => {{{script}}})();</script></div>"
    )
