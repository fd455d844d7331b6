"""Point at a matrix, and see its outlier channels and the tokens that light them."""

from collections.abc import Callable
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.inside.activations import Activations, Inputs, over_median
from workbench.plots import style
from workbench.plots.scene import Axis, Field, LayerGrid, Panel, Pick, Scale, Scene
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption
from workbench.widgets.what_if import token_table

_RANKS = 40
_BY = ("role", "layer")


class ActivationExplorer(Explorer):
    """Shows the result of `inside.read_activations`. It opens on `matrix`, or on the worst one.

    Of a layer's experts it shows the one with the largest input, or the one that `matrix` names.
    """

    @checked
    def __init__(self, activations: Activations, matrix: str | None = None) -> None:
        self._activations, table = activations, activations.table().dropna(subset="layer")
        asked = table["matrix"] == (matrix and activations.catalog.find(matrix).name)
        if table.empty or (matrix and not asked.any()):
            raise InputError(f"{matrix or 'each matrix'} is in no layer, or no token reached it")
        table = table.astype({"layer": int})
        order = table.assign(asked=asked).sort_values(["asked", "peak"], kind="stable")
        self._cells = table.loc[sorted(order.drop_duplicates(list(_BY), keep="last").index)]
        self._rows = {(row["role"], row["layer"]): row for row in self._cells.to_dict("records")}
        first = (table[asked] if matrix else self._cells.nlargest(1, "channel_ratio")).iloc[0]
        picks = {
            name: ipywidgets.Dropdown(options=table[name].unique().tolist(), value=first[name])
            for name in _BY
        }
        last = max(len(activations.tokens) - style.MOST_NAMED_TOKENS, 0)
        strongest = np.nanargmax(abs(activations.inputs[first["matrix"]].values[0]))
        picks["start"] = ipywidgets.IntSlider(min(max(strongest - 8, 0), last), max=last)
        super().__init__(picks, picks=picks)

    def table(self) -> pd.DataFrame:
        """A row per token: its largest input to the picked matrix, and the strongest channels."""
        tokens = token_table(self._activations.tokens["token"])
        if not (row := self._picked(self._values())):
            return tokens
        seen = self._activations.inputs[row["matrix"]]
        channels = {f"channel_{n}": x for n, x in zip(seen.strongest, seen.values, strict=True)}
        return tokens.assign(peak=seen.token_peak, **channels)

    def _picked(self, values: Values) -> Any:
        return self._rows.get((values["role"], values["layer"]))

    def _caption(self, values: Values) -> Caption:
        if not (row := self._picked(values)):
            return Caption("No such matrix", f"in layer {values['layer']}.")
        return Caption(
            f"{row['channel_ratio']:,.1f} times the median channel",
            f"is how strong input {row['channel']} of {row['matrix']} is. The largest input, "
            f"{row['peak']:,.4g}, comes with {row['token']!r} at position {row['position']}, and "
            f"is {row['token_ratio']:,.1f} times the median token's.",
        )

    def _view(self, values: Values) -> Scene:
        def each(read: Callable[[Inputs], Any]) -> dict[tuple[Any, ...], Any]:
            inputs = self._activations.inputs
            return {key: read(inputs[row["matrix"]]) for key, row in self._rows.items()}

        widths = each(lambda seen: (len(seen.rms), len(seen.strongest))).values()
        count, lit = np.min([(_RANKS, _RANKS), *widths], axis=0)
        ratios = each(lambda seen: np.sort(over_median(seen.rms))[::-1][:count])
        channels = Panel(
            "The strongest input channels of {role} in layer {layer}",
            Axis("", [""]),
            Axis("channel, strongest first", [str(rank + 1) for rank in range(count)]),
            [
                Field("RMS", ratios, 1, unit="median channel = 1"),
                Field("channel", each(lambda seen: np.argsort(-seen.rms)[:count].astype(str))),
            ],
            Scale(style.COLORS[:2]),
            kind="bars",
            by=_BY,
        )
        shares = each(lambda seen: abs(seen.values[:lit]) / max(seen.peak.max(), 1e-30))
        names = each(
            lambda seen: np.broadcast_to(seen.strongest[:lit, None], seen.values[:lit].shape)
        )
        tokens = Panel(
            "The tokens that light them",
            Axis("channel, strongest first", [str(rank + 1) for rank in range(lit)]),
            Axis(),
            [Field("size", shares, 2, unit="largest input = 1"), Field("channel", names, 0)],
            Scale.ink(1),
            by=_BY,
        )
        picks = [Pick(name, self.controls[name].options) for name in _BY]
        captions = {key: self._caption(dict(zip(_BY, key, strict=True))) for key in self._rows}
        text = list(self._activations.tokens["token"])
        return Scene([self._matrices(), channels, tokens], picks, text, by=_BY, captions=captions)

    def _matrices(self) -> Panel:
        grid = LayerGrid(self._cells, picks=True)
        fields = [
            Field("strongest channel", grid.read("channel_ratio"), 1, unit="median = 1"),
            Field("largest token over the median", grid.read("token_ratio"), 1),
            Field("kurtosis", grid.read("kurtosis"), 0),
        ]
        scale = Scale.of("cividis", 1, max(self._cells["channel_ratio"].max(), 10), log=True)
        hint = "Point at a matrix to see its channels, and click to stay on it"
        title = "Outliers in each matrix's inputs"
        return Panel(title, grid.rows, grid.columns, fields, scale, hint=hint, previews=True)
