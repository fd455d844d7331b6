"""Choose a GGUF file's size, see the type that each tensor gets, and keep the file."""

import math
import warnings
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import ipywidgets
import numpy as np
import pandas as pd

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.convert.calibrated import Encoder
from workbench.core.arguments import checked
from workbench.core.errors import WorkbenchWarning
from workbench.core.files import StrPath
from workbench.ggufio import GgufFile, open_gguf
from workbench.plots import style
from workbench.plots.files import type_panel
from workbench.plots.scene import Axis, Field, LayerGrid, Panel, Pick, Scale, Scene
from workbench.weights.engine import Engine
from workbench.widgets.explorer import Values
from workbench.widgets.sizes import SizeExplorer
from workbench.widgets.view import Caption

_STEP, _SIZES = 0.5, 7


class TypeExplorer(SizeExplorer):
    """Shows each tensor's GGUF type by file size. All sizes are planned at the start.

    Given a `path`, the file of the size on show is always at `.path`: there or, if another file
    is, beside it under a number. `keep` saves it anywhere.
    """

    _ending = ".gguf"

    @checked
    def __init__(
        self, encoder: Encoder | Engine | StrPath | Checkpoint, *, path: StrPath | None = None
    ) -> None:
        self._encoder = encoder = encoder if isinstance(encoder, Encoder) else Encoder(encoder)
        self._bits_made: float | None = None
        least = 8 * encoder.smallest / encoder.weights
        sizes = [(math.ceil(least / _STEP) + step) * _STEP for step in range(_SIZES)]
        self._plans = {bits: encoder.plan(bits=bits) for bits in sizes}
        options = [(f"{bits:g} bits", bits) for bits in sizes]
        slider = ipywidgets.SelectionSlider(options=options, value=sizes[1])
        super().__init__(encoder.engine, slider, path, picks=["size"])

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
        plans = self._plans
        grids = {(bits,): LayerGrid(plan[plan["type"] != "F32"]) for bits, plan in plans.items()}
        panel = type_panel(grids)
        types = panel.fields[1].slices
        smaller = {
            key: np.where(types[below] == types[key], "", types[below])
            for below, key in pairwise(types)
        }
        fields = [
            *panel.fields,
            Field("one size down", smaller, mark=0),
            Field("tensor", {key: grid.texts("name") for key, grid in grids.items()}),
            Field("bytes", {key: grid.read("bytes") for key, grid in grids.items()}, 0),
            Field("predicted KL", {k: grid.read("predicted_kl") for k, grid in grids.items()}, 5),
        ]
        marks = "changed from one size down"
        tensors = replace(panel, title="Types", fields=fields, by=["size"], marks=marks)
        sizes = Axis(
            "bits per weight", [f"{b:g}" for b in plans], picks=[{"size": b} for b in plans]
        )
        kls = [plan["predicted_kl"].sum() for plan in plans.values()]
        kl, scale = Field("KL", kls, 4, unit="nats per token"), Scale(style.COLORS[:2], log=True)
        curve = Panel(
            "Predicted KL (nats per token)", Axis("", [""]), sizes, [kl], scale, kind="bars"
        )
        labels = [f"{bits:g} bits" for bits in plans]
        captions = {(bits,): self._caption({"size": bits}) for bits in plans}
        slider = Pick("size", [*plans], labels, slider=True)
        layout = [[0, 0, 0, 1, 1]]
        return Scene([tensors, curve], [slider], layout=layout, by=["size"], captions=captions)
