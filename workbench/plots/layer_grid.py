"""Arrange a table of tensors as a grid, with a row for each role and a column for each layer."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from workbench.plots.scene import Axis


class LayerGrid:
    """`cells` groups the tensors by role and layer; a layer's experts may share a cell.

    Tensors outside any layer go in layer -1. The columns are `layers`, or else those that occur.
    """

    def __init__(self, table: pd.DataFrame, layers: Iterable[int] | None = None) -> None:
        self.table = table.assign(layer=table["layer"].astype(float).fillna(-1))
        self.cells = self.table.groupby(["role", "layer"], sort=False)
        self._roles = list(table["role"].unique())
        self._layers = sorted(self.table["layer"].unique() if layers is None else layers)
        self.rows = Axis("", self._roles)
        self.columns = Axis("layer", ["none" if n < 0 else f"{n:.0f}" for n in self._layers])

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
