"""Follow a tokenizer's bytes from its files down to single merges."""

import ipywidgets
import pandas as pd
from matplotlib.figure import Figure

from workbench import plots, tokenizer
from workbench.core.arguments import checked
from workbench.plots import style
from workbench.tokenizer.source import TokenizerSource
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption

_SHOWN = 16


class CapsuleExplorer(Explorer):
    """Shows a tokenizer's size at each level, and the bits of each merge from number `merge` on."""

    @checked
    def __init__(self, source: TokenizerSource, *, merge: int = 0) -> None:
        files = tokenizer.read_files(source)
        self._levels = tokenizer.level_table(files)
        self._merges = tokenizer.merge_table(files)
        alone = self._levels.query("path == 'self-contained'")
        self._raw, self._packed = alone["bytes"].iloc[[0, -1]]
        starts = [(name, number) for number, name in enumerate(alone["level"][:-1])]
        last = max(len(self._merges) - _SHOWN, 0)
        controls = {
            "start": ipywidgets.Dropdown(options=starts),
            "merge": ipywidgets.IntSlider(merge, max=last, layout={"width": "min(600px, 95%)"}),
        }
        super().__init__(controls)

    def table(self) -> pd.DataFrame:
        return self._merges.iloc[self._values()["merge"] :].head(_SHOWN)

    def _caption(self, values: Values) -> Caption:
        bits = self._merges["bits"].iloc[values["merge"] :].head(_SHOWN)
        return Caption(
            f"{bits.mean():.1f} bits",
            f"is the mean cost of these {len(bits)} merges in the new capsule, which holds "
            f"{self._raw:,} bytes of files in {self._packed:,}.",
        )

    def _plot(self, figure: Figure, values: Values) -> None:
        levels, merges = style.mosaic_axes(figure, (11, 5.2), "lm")
        plots.waterfall(self._levels.iloc[values["start"] :], ax=levels)
        plots.merge_costs(self._merges, values["merge"], _SHOWN, ax=merges)
        style.headline(figure, self._caption(values))
