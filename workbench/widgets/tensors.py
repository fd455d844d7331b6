"""A file's tensors as a grid of roles by layers."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.widgets.scene import Axis


class TensorGrid:
    """Tensors that share a cell, as a layer's experts may, are read together."""

    def __init__(self, tensors: pd.DataFrame) -> None:
        self._cells = tensors.fillna({"layer": -1}).groupby(["role", "layer"], sort=False)
        self._roles = list(tensors["role"].unique())
        self._layers = sorted(tensors["layer"].fillna(-1).unique())
        self.rows = Axis("", self._roles)
        self.columns = Axis("layer", ["none" if n < 0 else f"{n:.0f}" for n in self._layers])

    def read(self, column: str, how: Any = "sum") -> NDArray[Any]:
        grid = self._cells[column].agg(how).unstack().reindex(self._roles, columns=self._layers)
        return np.asarray(grid, float)

    def texts(self, column: str) -> NDArray[Any]:
        def named(texts: "pd.Series[str]") -> str:
            first, *rest = texts.unique()
            return f"{first} and {len(rest)} more" if rest else str(first)

        grid = self._cells[column].agg(named).unstack().reindex(self._roles, columns=self._layers)
        return grid.fillna("").to_numpy(object)
