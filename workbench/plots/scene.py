"""Describe a picture as grids of numbers, the tokens along them, and what a reader may pick.

panels.py draws a scene with matplotlib, and widgets/static/view.js draws it in a browser.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from matplotlib import colormaps
from numpy.typing import ArrayLike

from workbench.plots import style


@dataclass(frozen=True)
class Scale:
    """Maps values to colours. With `names` or `cycle`, value n simply has colour n."""

    colors: Sequence[Any]
    low: float = 0
    high: float = 1
    _: KW_ONLY
    power: float = 1
    names: Sequence[str] = ()
    cycle: bool = False
    log: bool = False

    @classmethod
    def of(cls, colormap: str, low: float, high: float, *, log: bool = False) -> "Scale":
        return cls(colormaps[colormap](np.linspace(0, 1, 17)).tolist(), low, high, log=log)

    @classmethod
    def ink(cls, high: float, *, low: float = 0, power: float = 1) -> "Scale":
        """Return a scale from nearly clear to blue, which suits a page of any colour."""
        return cls([("#2383E2", 0.07), "#2383E2"], low, high, power=power)


@dataclass(frozen=True)
class Axis:
    """Rows or columns. Without `labels` they are the scene's tokens.

    A click on one sets its `picks`. Neighbours in one of `groups` share a label on the axis.
    `edges` makes the columns spans of a file, whose sizes are the panel's second field.
    """

    name: str = "token"
    labels: Sequence[str] | None = None
    _: KW_ONLY
    picks: Sequence[Mapping[str, Any]] = ()
    groups: Sequence[str] = ()
    edges: Sequence[int] = ()

    def picked(self, picks: Mapping[str, Any]) -> int | None:
        """Return the index of the row or column that these picks select."""
        holds = (own and own.items() <= picks.items() for own in self.picks)
        return next((index for index, held in enumerate(holds) if held), None)


@dataclass(frozen=True)
class Field:
    """A number or a text for each cell, as [rows, columns]; NaN or "" where there is none.

    In a panel with `by`, `values` maps the picks' values, as a tuple, to such an array.
    Cells of at least `mark` in size are marked. A `written` field is printed where it fits.
    A `ticked` one is drawn over a still picture's bars, and one with no name only gives colours.
    """

    name: str
    values: ArrayLike | Mapping[tuple[Any, ...], ArrayLike]
    decimals: int = 3
    _: KW_ONLY
    mark: float | None = None
    written: bool = False
    ticked: bool = False
    unit: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.name and self.unit else self.name or self.unit

    @property
    def slices(self) -> Mapping[tuple[Any, ...], ArrayLike]:
        return self.values if isinstance(self.values, Mapping) else {(): self.values}


@dataclass(frozen=True)
class Panel:
    """One grid, coloured by its first field; the pointer reads them all.

    "{layer}" in the title stands for that pick. `marks` says what a marked cell means.
    A browser adds the `hint` to the title. If it `previews`, pointing shows what a click would.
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
    hint: str = ""
    previews: bool = False


@dataclass(frozen=True)
class Pick:
    """A menu for the control `name`. With `notes`, one for each value, it is a list to search.

    `counts` shortens the menu by another pick: {"layer": {0: 4}} leaves four in layer 0.
    """

    name: str
    values: Sequence[Any]
    labels: Sequence[str] = ()
    _: KW_ONLY
    notes: Sequence[str] = ()
    slider: bool = False
    counts: Mapping[str, Mapping[Any, int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Scene:
    """Panels, with `notes` below them. A browser also shows the `tokens` as text.

    `layout` is a matplotlib mosaic of the panels' numbers; by default they are stacked.
    `captions`, for the values of the picks `by`, replace the explorer's even with no kernel.
    """

    panels: Sequence[Panel]
    picks: Sequence[Pick] = ()
    tokens: Sequence[str] = ()
    notes: Mapping[str, str] = field(default_factory=dict)
    layout: Sequence[Sequence[int]] = ()
    by: Sequence[str] = ()
    captions: Mapping[tuple[Any, ...], tuple[str, str]] = field(default_factory=dict)


def layer_rows(layers: Iterable[int]) -> Axis:
    picks = [{"layer": layer} for layer in layers]
    return Axis("layer", [str(pick["layer"]) for pick in picks], picks=picks)


def token_bars(title: str, fields: Sequence[Field], by: Sequence[str] = ()) -> Panel:
    scale = Scale(style.COLORS[:2])
    return Panel(title, Axis("", [""]), Axis(), fields, scale, kind="bars", by=by)


class LayerGrid:
    """`cells` groups the tensors by role and layer; a layer's experts may share a cell.

    Tensors outside any layer go in layer -1. The columns are `layers`, or else those that occur.
    With `picks`, a click sets those of "role" and "layer".
    """

    def __init__(
        self, table: pd.DataFrame, layers: Iterable[int] | None = None, picks: bool = False
    ) -> None:
        self.table = table.assign(layer=table["layer"].astype(float).fillna(-1))
        self.cells = self.table.groupby(["role", "layer"], sort=False)
        self._roles = list(table["role"].unique())
        self._layers = sorted(self.table["layer"].unique() if layers is None else layers)
        self.rows = Axis("", self._roles)
        self.columns = Axis("layer", ["none" if n < 0 else f"{n:.0f}" for n in self._layers])
        if picks:
            self.rows = replace(self.rows, picks=[{"role": role} for role in self._roles])
            self.columns = replace(self.columns, picks=[{"layer": int(n)} for n in self._layers])

    def read(self, column: str, how: Any = "sum") -> pd.DataFrame:
        """Aggregate a column in each cell. A cell without tensors is NaN."""
        grid = self.cells[column].agg(how).unstack().reindex(self._roles, columns=self._layers)
        return pd.DataFrame(grid)

    def texts(self, column: str) -> pd.DataFrame:
        """Return each cell's first text in a column, with a count of any others."""

        def named(texts: "pd.Series[str]") -> str:
            first, *rest = texts.unique()
            return f"{first} and {len(rest)} more" if rest else str(first)

        return self.read(column, named).fillna("")
