"""Walk along a text, and see which tokens compression sent to other experts."""

from collections.abc import Mapping

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import plots
from workbench.core.errors import InputError
from workbench.plots import style
from workbench.plots.drift import draw_token_kl
from workbench.step35 import Drift
from workbench.widgets.explorer import Explorer, Values

_SHOWN = style.MOST_NAMED_TOKENS


class DriftExplorer(Explorer):
    """`drifts` are results of `step35.drift` on one text, by the name to show for each."""

    def __init__(self, drifts: Mapping[str, Drift], *, start: int = 0) -> None:
        if not drifts or not all(drift.flips for drift in drifts.values()):
            raise InputError("need at least one drift, of a model with experts")
        self._drifts = dict(drifts)
        last = max(min(len(drift.tokens) for drift in drifts.values()) - _SHOWN, 0)
        controls = {
            "model": ipywidgets.Dropdown(options=list(drifts)),
            "start": ipywidgets.IntSlider(start, max=last, layout={"width": "600px"}),
        }
        super().__init__(controls)

    def table(self) -> pd.DataFrame:
        values = self._values()
        drift = self._drifts[values["model"]]
        flips = {f"flips_{layer}": flips for layer, flips in drift.flips.items()}
        return drift.tokens.assign(**flips).iloc[values["start"] :].head(_SHOWN)

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        top, bottom = style.panels(figure, (11, 5.4), "t;b", sharex=True)
        draw_token_kl(top, self.table(), values["model"])
        plots.flip_map(self._drifts[values["model"]], values["start"], _SHOWN, ax=bottom)
