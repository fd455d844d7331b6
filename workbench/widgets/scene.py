"""What a live view shows: grids of numbers, the tokens along them, and what a reader may pick.

static/view.js draws any scene. Arrays travel as deflated whole numbers, a slice at a time.
"""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, is_dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from numpy.typing import ArrayLike

from workbench.core import display


@dataclass(frozen=True)
class Scale:
    """From values to colours. With `names` or `cycle`, value n simply has colour n."""

    colors: Sequence[Any]
    low: float = 0
    high: float = 1
    _: KW_ONLY
    power: float = 1
    names: Sequence[str] = ()
    cycle: bool = False

    @classmethod
    def of(cls, colormap: str, low: float, high: float) -> "Scale":
        return cls(colormaps[colormap](np.linspace(0, 1, 17)).tolist(), low, high)

    @classmethod
    def ink(cls, high: float, *, low: float = 0, power: float = 1) -> "Scale":
        """From nearly clear to blue, which suits a page of any colour."""
        return cls([("#2383E2", 0.07), "#2383E2"], low, high, power=power)


@dataclass(frozen=True)
class Axis:
    """Rows or columns. Without `labels` they are the scene's tokens.

    A click on one sets its `picks`. Neighbours in one of `groups` share a label on the axis.
    `edges` gives columns unequal widths.
    """

    name: str = "token"
    labels: Sequence[str] | None = None
    _: KW_ONLY
    picks: Sequence[Mapping[str, Any]] = ()
    groups: Sequence[str] = ()
    edges: Sequence[int] = ()


@dataclass(frozen=True)
class Field:
    """A number or a text for each cell, as [rows, columns]; NaN or "" where there is none.

    In a panel with `by`, `values` maps the picks' values, as a tuple, to such an array.
    Cells of at least `mark` in size are marked. A `written` field is printed where it fits, and
    one with no name only gives the colours.
    """

    name: str
    values: ArrayLike | Mapping[tuple[Any, ...], ArrayLike]
    decimals: int = 3
    _: KW_ONLY
    mark: float | None = None
    written: bool = False


@dataclass(frozen=True)
class Panel:
    """One grid, coloured by its first field; the pointer reads them all.

    "{layer}" in the title stands for that pick. `marks` says what a marked cell means.
    """

    title: str
    rows: Axis
    columns: Axis
    fields: Sequence[Field]
    scale: Scale
    _: KW_ONLY
    kind: Literal["cells", "bars"] = "cells"
    by: Sequence[str] = ()
    marks: str = ""


@dataclass(frozen=True)
class Pick:
    """A menu for the control `name`. With `notes`, one for each value, it is a list to search.

    `counts` shortens the menu by another pick: {"layer": {0: 4}} leaves four in layer 0.
    `captions`, one for each value, replace the explorer's even with no kernel.
    """

    name: str
    values: Sequence[Any]
    labels: Sequence[str] = ()
    _: KW_ONLY
    notes: Sequence[str] = ()
    captions: Sequence[tuple[str, str]] = ()
    slider: bool = False
    counts: Mapping[str, Mapping[Any, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scene:
    """The `tokens` are shown as text, tinted by the first panel's picked row. `notes` go last."""

    panels: Sequence[Panel]
    picks: Sequence[Pick] = ()
    tokens: Sequence[str] = ()
    notes: Mapping[str, str] = field(default_factory=dict)

    def to_json(self) -> str:
        notes = {name: display.in_order(text) for name, text in self.notes.items()}
        whole = {**vars(self), "labels": display.token_labels(self.tokens), "notes": notes}
        return json.dumps(whole, default=_plain, separators=(",", ":"), allow_nan=False)


def _plain(part: Any) -> Any:
    if isinstance(part, Field):
        slices = part.values if isinstance(part.values, Mapping) else {(): part.values}
        packed = {_key(key): _pack(v, part.decimals) for key, v in slices.items()}
        return vars(part) | {"values": packed}
    if isinstance(part, Scale):
        return vars(part) | {"colors": to_rgba_array(list(part.colors)).round(3).tolist()}
    if isinstance(part, np.generic):
        return part.item()
    return vars(part) if is_dataclass(part) else list(part)


def _key(picks: tuple[Any, ...]) -> str:
    """As JavaScript joins them, which writes 3.0 as 3."""
    return "/".join(f"{pick:g}" if isinstance(pick, float) else str(pick) for pick in picks)


def _pack(values: ArrayLike, decimals: int) -> dict[str, Any]:
    """Each cell as a count of steps above `base`, 0 for none, one plane of bytes after another."""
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
