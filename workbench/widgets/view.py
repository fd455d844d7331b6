"""The browser's side of an explorer: as a widget, and as HTML that needs no kernel."""

import base64
import html
import json
import zlib
from dataclasses import is_dataclass
from importlib import resources
from typing import Any, NamedTuple

import anywidget
import numpy as np
import pandas as pd
import traitlets
from matplotlib.colors import to_rgba_array
from numpy.typing import ArrayLike

from workbench.core import display
from workbench.core.display import PLAIN, in_order
from workbench.plots.scene import Field, Scale, Scene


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


def to_json(scene: Scene) -> str:
    notes = {name: display.in_order(text) for name, text in scene.notes.items()}
    whole = {**vars(scene), "labels": display.token_labels(scene.tokens), "notes": notes}
    whole["captions"] = {_key(k): [*map(in_order, words)] for k, words in scene.captions.items()}
    return json.dumps(whole, default=_plain, separators=(",", ":"), allow_nan=False)


def _plain(part: Any) -> Any:
    if isinstance(part, Field):
        packed = {_key(key): _pack(v, part.decimals) for key, v in part.slices.items()}
        return vars(part) | {"values": packed}
    if isinstance(part, Scale):
        return vars(part) | {"colors": to_rgba_array(list(part.colors)).round(3).tolist()}
    if isinstance(part, np.generic):
        return part.item()
    return vars(part) if is_dataclass(part) else list(part)


def _key(picks: tuple[Any, ...]) -> str:
    """Join picks as JavaScript does, which writes 3.0 as 3."""
    return "/".join(f"{pick:g}" if isinstance(pick, float) else str(pick) for pick in picks)


def _pack(values: ArrayLike, decimals: int) -> dict[str, Any]:
    """Store each cell as a count of steps above `base`, or 0 for none, in planes of bytes."""
    cells, texts = np.asarray(values).ravel(), None
    if cells.dtype.kind in "OU":
        codes, found = pd.factorize(cells)
        cells, texts, decimals = np.where(cells == "", np.nan, codes), found.tolist(), 0
    present = np.isfinite(cells)
    steps = np.rint(cells[present].astype(float) * 10**decimals).astype(np.int64)
    base = int(steps.min(initial=0)) - 1
    steps -= base
    planes = np.zeros(((int(steps.max(initial=1)).bit_length() + 7) // 8, len(cells)), np.uint8)
    for number, plane in enumerate(planes):
        plane[present] = (steps >> 8 * number) & 255
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)  # as small as the default here, and quicker
    data = base64.b64encode(deflater.compress(planes.tobytes()) + deflater.flush()).decode()
    return {"base": base, "unit": 10**decimals, "count": len(cells), "data": data, "texts": texts}
