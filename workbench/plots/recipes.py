"""Recipes: where the bits go, what a size costs, and how far a prediction can be trusted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.core.errors import check_choice
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Field, LayerGrid, Panel, Scale
from workbench.weights.lab.predict import HARSH_KL
from workbench.weights.lab.recipe import ORIGINAL

LEAST_KL, MOST_BITS = 1e-4, 8.5
_VALUES = {"bits": "bits per weight", "kl": "predicted KL (nats per token)"}
_FACTOR = 2


@checked
def recipe_map(table: pd.DataFrame, value: str = "bits", *, ax: Axes | None = None) -> Axes:
    """Draw the "bits" or "kl" of a `Prediction`'s table, by layer and role. Grey is unchanged."""
    check_choice("value", value, _VALUES)
    style.check_columns(table, ["layer", "role", "codec", "bytes", "weights", "kl"])
    grid = LayerGrid(table.assign(changed=table["codec"] != ORIGINAL))
    numbers = 8 * grid.read("bytes") / grid.read("weights")
    scale = Scale.of("viridis", 2, MOST_BITS)
    if value == "kl":
        high = max(float((numbers := grid.read("kl")).max().max()), LEAST_KL)
        scale = Scale.of("viridis", high / 1000, high, log=True)
    changed, name = grid.read("changed"), f"{_VALUES[value]}; grey: unchanged"
    field = Field(name, numbers.where(changed > 0), 1, written=value == "bits")
    ax = style.axes(ax, (8.0, 4.6))
    ax.imshow(changed * 0 + 0.2, "Greys", vmin=0, vmax=1, **style.RASTER)
    return draw_panel(ax, Panel("", grid.rows, grid.columns, [field], scale))


@checked
def prediction_check(table: pd.DataFrame, kl: str = "kl", *, ax: Axes | None = None) -> Axes:
    """Draw `predicted_kl` against the measured column `kl`, with a series for each `model`."""
    style.check_columns(table, ["predicted_kl"], kl)
    ax, values = style.axes(ax, (5.4, 5.0)), table[["predicted_kl", kl]].to_numpy()
    ends = np.array([values[values > 0].min() / 2, values.max() * 2])
    ax.fill_between(ends, ends / _FACTOR, ends * _FACTOR, color="0.92")
    ax.plot(ends, ends, **style.BOUND, label=f"equal; shaded: within a factor of {_FACTOR}")
    named = table if "model" in table else table.assign(model="recipes")
    ax.set(xlabel=f"measured {style.label('kl')}", ylabel=_VALUES["kl"])
    for number, (name, rows) in enumerate(named.groupby("model", sort=False)):
        style.curve(ax, rows, kl, "predicted_kl", **style.series(number), ls="", label=str(name))
    ax.set(xlim=ends, ylim=ends)
    style.log_axis(ax)
    style.log_axis(ax, "x")
    style.legend(ax, loc="upper left")
    return ax


def draw_tried(
    ax: Axes, frontier: pd.DataFrame, tried: pd.DataFrame, current: int, size: float
) -> None:
    """Draw recipes beside the frontier, with a ring on the `current` one and a line at `size`."""
    ax.set(ylabel=f"KL (nats per token), from {LEAST_KL:g} up")
    ax.plot(frontier["bytes"] / 1e6, frontier["kl"], **style.BOUND, label="best predicted")
    mb, predicted = tried["bytes"] / 1e6, tried["predicted_kl"].clip(lower=LEAST_KL)
    ax.plot(mb, predicted, **style.series(0), ls="", label="tried: predicted", clip_on=False)
    if (measured := tried["kl"].clip(lower=LEAST_KL)).notna().any():
        ax.vlines(mb, predicted, measured, color="0.6", linewidth=1)
        rows = tried.assign(mb=mb, kl=measured)
        style.curve(ax, rows, "mb", "kl", **style.series(1), ls="", label="tried: measured")
    ring = mb.iloc[current], predicted.iloc[current]
    ax.plot(*ring, "o", markersize=12, mfc="none", color="black", clip_on=False)
    ax.axvline(size / 1e6, **style.GUIDE, label="size to allocate for")
    top = 2 * max(HARSH_KL, predicted.max(), measured.fillna(0).max())
    ax.axhspan(HARSH_KL, top, color="0.92")
    ax.plot([], [], color="0.92", lw=8, label="too harsh to predict")
    ax.set(xlabel="whole model (MB)", ylim=(LEAST_KL, top))
    style.log_axis(ax, "x")
    style.log_axis(ax)
    style.legend(ax, loc="lower left")


@checked
def recipe_scores(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw a table of `Study.measure`: a row for each recipe, and a mark for each text."""
    style.check_columns(table, ["setting", "text"], "kl")
    if "method" in table and table["method"].nunique() > 1:  # they may share a setting
        parts = table[["method", "setting"]].fillna("").to_numpy()
        table = table.assign(setting=[", ".join(filter(None, each)) for each in parts])
    names = list(table["setting"].unique())
    ax, texts = style.axes(ax, (8.0, 1.2 + 0.42 * len(names))), table.groupby("text", sort=False)
    ax.set(xlabel=style.label("kl"), ylim=(len(names) - 0.5, -0.5))
    for number, (text, rows) in enumerate(texts):
        places = rows["setting"].map(names.index) + 0.6 * ((number + 0.5) / len(texts) - 0.5)
        placed = rows.assign(place=places)
        style.curve(ax, placed, "kl", "place", **style.series(number), ls="", label=text)
    if "uniform_kl" in table:
        style.chance_line(ax.xaxis, table["uniform_kl"].mean(), "even guessing", style.BOUND)
    style.log_axis(ax, "x")
    ax.set_yticks(range(len(names)), map(style.literal, names))
    ax.grid(axis="x", color="0.9")
    style.legend(ax, **style.BESIDE)
    return ax
