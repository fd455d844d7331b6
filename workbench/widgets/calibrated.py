"""Choose a GGUF file's size, see the type that each tensor gets, and keep the file."""

import math
import warnings
from itertools import pairwise
from pathlib import Path

import ipywidgets
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.wbk import weight_count
from workbench.convert.calibrated import Encoder
from workbench.core.arguments import checked
from workbench.core.errors import WorkbenchWarning
from workbench.core.files import StrPath
from workbench.ggufio import GgufFile, open_gguf
from workbench.plots import style
from workbench.plots.calibrated import draw_predicted, type_map
from workbench.widgets.explorer import Values
from workbench.widgets.scene import Axis, Field, Panel, Pick, Scale, Scene
from workbench.widgets.sizes import SizeExplorer
from workbench.widgets.tensors import TensorGrid
from workbench.widgets.view import Caption

_STEP, _SIZES = 0.5, 7


class TypeExplorer(SizeExplorer):
    """Every size is planned from one pricing of the tensors, so the picture follows at once.

    Given a `path`, the file of the size on show is always at `.path`: there or, if another file
    is, beside it under a number. `keep` saves it anywhere.
    """

    _ending = ".gguf"

    @checked
    def __init__(
        self, encoder: Encoder | StrPath | Checkpoint, *, path: StrPath | None = None
    ) -> None:
        self._encoder = encoder = encoder if isinstance(encoder, Encoder) else Encoder(encoder)
        self._bits_made: float | None = None
        least = 8 * encoder.smallest / weight_count(encoder.checkpoint)
        sizes = [(math.ceil(least / _STEP) + step) * _STEP for step in range(_SIZES)]
        self._plans = {bits: encoder.plan(bits=bits) for bits in sizes}
        options = [(f"{bits:g} bits", bits) for bits in sizes]
        slider = ipywidgets.SelectionSlider(options=options, value=sizes[1])
        super().__init__(encoder.job, slider, path, picks=["size"])

    def table(self) -> pd.DataFrame:
        """Each tensor's type at the current size."""
        return self._plans[self.controls["size"].value]

    def keep(self, path: StrPath) -> GgufFile:
        """Save the file of the chosen size."""
        self._keep(path)
        return open_gguf(path)

    def _made(self, bits: float) -> Path:
        path = Path(self._scratch.name, "model.gguf")
        if bits != self._bits_made:
            self._bits_made = None
            # It may warn that the file is below its size, which the note under the slider shows.
            with warnings.catch_warnings(action="ignore", category=WorkbenchWarning):
                self._encoder.write(path, bits=bits, score=False)
            self._bits_made = bits
        return path

    def _caption(self, values: Values) -> Caption:
        plan = self._plans[values["size"]]
        return Caption(
            f"{plan['predicted_kl'].sum():.3g} nats per token",
            f"is the KL from the original that is predicted at {values['size']:g} bits per weight, "
            f"with {plan['bytes'].sum():,} bytes of tensors.",
        )

    def _view(self, values: Values) -> Scene:
        plans = {bits: plan[plan["type"] != "F32"] for bits, plan in self._plans.items()}
        widths = pd.concat(plans).groupby("type")["bits_per_weight"].min().sort_values()
        names = list(widths.index)
        grids = {
            (bits,): TensorGrid(plan.assign(number=plan["type"].map(names.index)))
            for bits, plan in plans.items()
        }
        types = {key: grid.texts("type") for key, grid in grids.items()}
        smaller = {
            key: np.where(types[below] == types[key], "", types[below])
            for below, key in pairwise(types)
        }
        fields = [
            Field("", {key: grid.read("number", "max") for key, grid in grids.items()}, 0),
            Field("type", types, written=True),
            Field("one size down", smaller, mark=0),
            Field("tensor", {key: grid.texts("name") for key, grid in grids.items()}),
            Field("bytes", {key: grid.read("bytes") for key, grid in grids.items()}, 0),
            Field("predicted KL", {k: grid.read("predicted_kl") for k, grid in grids.items()}, 5),
        ]
        scale = Scale(colormaps["viridis"](np.linspace(0, 1, len(names))).tolist(), names=names)
        grid, marks = grids[values["size"],], "changed from one size down"
        tensors = Panel("Types", grid.rows, grid.columns, fields, scale, by=["size"], marks=marks)
        sizes = Axis(
            "bits per weight", [f"{b:g}" for b in plans], picks=[{"size": b} for b in plans]
        )
        kl = Field("predicted KL", [p["predicted_kl"].sum() for p in self._plans.values()], 4)
        title = "Predicted KL (nats per token)"
        curve = Panel(title, Axis("", [""]), sizes, [kl], Scale(style.COLORS[:2]), kind="bars")
        labels = [f"{bits:g} bits" for bits in plans]
        captions = [self._caption({"size": bits}) for bits in plans]
        return Scene(
            [tensors, curve], [Pick("size", [*plans], labels, captions=captions, slider=True)]
        )

    def _draw_backdrop(self, figure: Figure, values: Values) -> None:
        types, curve = style.panels(figure, (11, 5), "tc", width_ratios=[3, 2])
        type_map(self._plans[values["size"]], ax=types)
        totals = pd.concat(self._plans).groupby(level=0)[["predicted_kl"]].sum()
        draw_predicted(curve, totals, values["size"])
        style.headline(figure, self._caption(values))
