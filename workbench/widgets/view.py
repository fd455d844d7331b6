"""The browser's side of an explorer: as a widget, and as HTML that needs no kernel."""

import html
import json
from importlib import resources
from typing import NamedTuple

import anywidget
import traitlets

from workbench.core.display import PLAIN

_STATIC = resources.files(__package__) / "static"
_SCRIPT = "".join((_STATIC / name).read_text("utf-8") for name in ("grid.js", "view.js"))
_SAVED = (_STATIC / "saved.js").read_text("utf-8")
_STYLE = (_STATIC / "view.css").read_text("utf-8")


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

    _esm, _css = _SCRIPT + "export default { render: renderWidget };\n", _STYLE
    scene = traitlets.Unicode().tag(sync=True)
    picks = traitlets.Dict().tag(sync=True)
    picked = traitlets.Dict().tag(sync=True)


def saved_html(view: View, caption: Caption | None, png: str, alt: str) -> str:
    """The still picture, which the view replaces wherever scripts may run."""
    script = _SAVED
    if view.scene:
        data = f"{view.scene}, {json.dumps(view.picks)}".replace("<", r"\u003c")
        script += f"{_SCRIPT}renderSaved(saved, {data});"
    return (
        f'<div class="wb-saved"><style>{_STYLE}</style>{caption.html() if caption else ""}'
        f'<img src="data:image/png;base64,{png}" alt="{html.escape(alt)}">'
        f"<script>(() => {{{script}}})();</script></div>"
    )
