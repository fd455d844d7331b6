"""Choose a GGUF file's size, and see the type that each tensor gets."""

import math

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench.checkpoints.wbk import weight_count
from workbench.convert.calibrated import Encoder
from workbench.plots import style
from workbench.plots.calibrated import draw_predicted, type_map
from workbench.widgets.explorer import Explorer, Values

_STEP, _SIZES = 0.5, 7


class TypeExplorer(Explorer):
    """Nothing is written: every size is planned from one pricing of the tensors."""

    def __init__(self, encoder: Encoder) -> None:
        least = 8 * encoder.smallest / weight_count(encoder.checkpoint)
        sizes = [(math.ceil(least / _STEP) + step) * _STEP for step in range(_SIZES)]
        self._plans = {bits: encoder.plan(bits=bits) for bits in sizes}
        options = [(f"{bits:g} bits", bits) for bits in sizes]
        super().__init__({"size": ipywidgets.SelectionSlider(options=options, value=sizes[1])})

    def table(self) -> pd.DataFrame:
        """Each tensor's type at the current size."""
        return self._plans[self.controls["size"].value]

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        types, curve = style.panels(figure, (11, 4.6), "tc", width_ratios=[3, 2])
        type_map(self._plans[values["size"]], ax=types)
        totals = pd.concat(self._plans).groupby(level=0)[["predicted_kl"]].sum()
        draw_predicted(curve, totals, values["size"])
