"""Drag rank and bits on a weight matrix."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_choice
from workbench.models.load import ModelSource, load_model
from workbench.plots import dashboard
from workbench.weights import Codec, Corrected, LowRank, Matrix, Rounding, sweep
from workbench.weights.codecs.codec import run_codec
from workbench.weights.lab.what_if import PassageScorer
from workbench.widgets.explorer import Explorer, Values
from workbench.widgets.view import Caption

Method = Callable[..., Codec]

PASSAGE = (
    "We face hard choices this year, at home and abroad. Prices are high and jobs are few. Tonight "
    "I bring a plan to the Congress, and I ask for the support of the American"
)
_BITS, _CURVE_BITS, _CURVE_RANKS = range(2, 9), 4, 7


def _default_methods(whiten: bool) -> dict[str, Method]:
    methods: dict[str, Method] = {"SVD": lambda rank, bits: LowRank(rank, bits)}
    if whiten:
        methods["whitened SVD"] = lambda rank, bits: LowRank(rank, bits, whiten=True)
    return methods | {
        "rounding": lambda bits: Rounding(bits),
        "rounding + SVD": lambda rank, bits: Corrected(
            Rounding(bits), LowRank(rank, 4, whiten=whiten)
        ),
    }


class MatrixExplorer(Explorer):
    """Shows one codec's error and bytes and, given the `model`, its effect on a `passage`.

    `methods` adds codecs to the menu: each is a class or function that takes `rank`, `bits`,
    both or neither. `method`, `rank` and `bits` are where the controls start.
    """

    @checked
    def __init__(
        self,
        matrices: Matrix | Iterable[Matrix],
        model: ModelSource | None = None,
        *,
        methods: Mapping[str, Method] | None = None,
        method: str = "SVD",
        rank: int | None = None,
        bits: int = 4,
        passage: str = PASSAGE,
    ) -> None:
        self._matrices = [matrices] if isinstance(matrices, Matrix) else list(matrices)
        if not self._matrices:
            raise InputError("the list of matrices is empty")
        calibrated = all(matrix.inputs for matrix in self._matrices)
        self._methods = _default_methods(calibrated) | dict(methods or {})
        check_choice("method", method, self._methods)
        check_choice("bits", bits, _BITS)
        self._passage = None if model is None else PassageScorer(load_model(model), passage)
        self._curves: dict[int, pd.DataFrame] = {}
        self._marked: tuple[Values, dashboard.Marks] | None = None
        self._canvas: tuple[Hashable, FigureCanvasAgg, Any] | None = None
        full = min(self._matrices[0].shape)
        controls = {
            "method": ipywidgets.Dropdown(options=list(self._methods), value=method),
            "rank": ipywidgets.IntSlider(rank or full // 4, min=1, max=full),
            "bits": ipywidgets.IntSlider(bits, min=_BITS[0], max=_BITS[-1]),
        }
        if calibrated:
            errors = {"of the weights": "weight_error", "of the outputs": "output_error"}
            controls["error"] = ipywidgets.Dropdown(options=errors)
        if len(self._matrices) > 1:
            names = [(matrix.name, number) for number, matrix in enumerate(self._matrices)]
            controls["matrix"] = ipywidgets.Dropdown(
                options=names, layout={"width": "min(600px, 95%)"}
            )
        super().__init__(controls)

    @property
    def codec(self) -> Codec:
        """The codec that the controls describe, ready for `what_if`."""
        values = self._values()
        return self._make(values["method"], values)

    def table(self) -> pd.DataFrame:
        with self._lock:
            return pd.DataFrame([self._marks(self._values()).row])

    def _fit_controls(self, values: Values) -> None:
        self.controls["rank"].max = min(self._matrix(values).shape)
        for name in ("rank", "bits"):
            self.controls[name].disabled = name not in self._takes(values["method"])

    def _matrix(self, values: Values) -> Matrix:
        return self._matrices[int(values.get("matrix", 0))]

    def _takes(self, method: str) -> list[str]:
        parameters = inspect.signature(self._methods[method]).parameters
        return [name for name in ("rank", "bits") if name in parameters]

    def _make(self, method: str, values: Values) -> Codec:
        return self._methods[method](**{name: values[name] for name in self._takes(method)})

    def _curve(self, matrix: Matrix, method: str) -> pd.DataFrame:
        takes = self._takes(method)
        settings: list[dict[str, Any]] = [{"bits": bits} for bits in _BITS] if takes else [{}]
        if "rank" in takes:
            ranks = np.unique(np.linspace(1, min(matrix.shape), _CURVE_RANKS).astype(int))
            settings = [{"rank": int(rank), "bits": _CURVE_BITS} for rank in ranks]
        table = sweep(matrix, [self._make(method, setting) for setting in settings])
        return table.assign(
            method=f"{method}, {_CURVE_BITS}-bit numbers" if len(takes) == 2 else method
        )

    def _backdrop(self, values: Values) -> dashboard.Backdrop:
        number, matrix = values.get("matrix", 0), self._matrix(values)
        if number not in self._curves:
            self._curves[number] = pd.concat(self._curve(matrix, name) for name in self._methods)
        return dashboard.Backdrop(
            matrix.name,
            self._curves[number],
            values.get("error", "weight_error"),
            matrix.weight[: dashboard.CORNER, : dashboard.CORNER].numpy(),
            self._passage.text if self._passage else "",
            self._passage.next_tokens if self._passage else None,
        )

    def _caption(self, values: Values) -> Caption:
        marks, error = self._marks(values), values.get("error", "weight_error")
        return Caption(
            f"{marks.row[error]:.1%} error",
            f"in the {error.removesuffix('_error')}s, as a share of their norm, is what "
            f"{marks.label} leaves at {marks.row['bits_per_weight']:.2f} bits per weight.",
        )

    def _marks(self, values: Values) -> dashboard.Marks:
        if not self._marked or self._marked[0] != values:
            self._marked = values, self._new_marks(values)
        return self._marked[1]

    def _new_marks(self, values: Values) -> dashboard.Marks:
        matrix, codec = self._matrix(values), self._make(values["method"], values)
        trip = run_codec(matrix, codec)
        row, odds = trip.row() | {"floor": codec.floor(matrix)}, None
        if self._passage:
            scores, odds = self._passage.effect(trip)
            row |= scores
        corner = trip.decoded[: dashboard.CORNER, : dashboard.CORNER].numpy()
        return dashboard.Marks(codec.label, row, corner, odds)

    def _plot(self, figure: Figure, values: Values) -> None:
        dashboard.draw_backdrop(figure, backdrop := self._backdrop(values))
        dashboard.draw_marks(figure, backdrop, self._marks(values))

    def _render(self, values: Values) -> FigureCanvasAgg:
        """Redraw only the marks, over a cached backdrop, so that dragging a slider is quick."""
        backdrop, marks = self._backdrop(values), self._marks(values)
        key = values.get("matrix"), values.get("error")
        if not self._canvas or self._canvas[0] != key:
            canvas = FigureCanvasAgg(Figure(dpi=100))
            dashboard.draw_backdrop(canvas.figure, backdrop)
            canvas.draw()
            self._canvas = key, canvas, canvas.copy_from_bbox(canvas.figure.bbox)
        (_, canvas, pixels), self._canvas = self._canvas, None  # an error may leave marks on it
        canvas.restore_region(pixels)
        for artist in dashboard.draw_marks(canvas.figure, backdrop, marks):
            canvas.figure.draw_artist(artist)
            artist.remove()
        self._canvas = key, canvas, pixels
        return canvas
