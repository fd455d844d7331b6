"""Recipes: where the bits go, what a size costs, and how far a prediction can be trusted."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.core.arguments import checked
from workbench.core.errors import check_choice
from workbench.plots import style
from workbench.weights.lab.predict import HARSH_KL
from workbench.weights.lab.recipe import ORIGINAL

LEAST_KL, MOST_BITS = 1e-4, 8.5
_VALUES = {"bits": "bits per weight", "kl": "predicted KL (nats per token)"}
_FACTOR, _MOST_WRITTEN = 1.5, 13


@checked
def recipe_map(table: pd.DataFrame, value: str = "bits", *, ax: Axes | None = None) -> Axes:
    """The "bits" or "kl" of a `Prediction`'s table, by layer and role. Grey is unchanged."""
    check_choice("value", value, _VALUES)
    style.check_columns(table, ["layer", "role", "codec", "bytes", "weights", "kl"])
    ax = style.axes(ax, (8.0, 4.6))
    rows = table.assign(layer=table["layer"].fillna(-1), changed=table["codec"] != ORIGINAL)
    cells = rows.groupby(["role", "layer"], sort=False)[["bytes", "weights", "kl", "changed"]].sum()
    numbers = 8 * cells["bytes"] / cells["weights"] if value == "bits" else cells["kl"]
    grid, present = (
        each.unstack().reindex(rows["role"].unique()).sort_index(axis=1)
        for each in (numbers.where(cells["changed"] > 0), cells["weights"])
    )
    high = max(float(numbers.max()), LEAST_KL)
    norm = Normalize(2, MOST_BITS) if value == "bits" else LogNorm(high / 1000, high, clip=True)
    ax.imshow(present * 0 + 0.2, "Greys", vmin=0, vmax=1, **style.RASTER)
    image = ax.imshow(grid, "viridis", norm, **style.RASTER)
    ax.figure.colorbar(image, ax=ax, label=f"{_VALUES[value]}; grey: unchanged")
    if value == "bits" and len(grid.columns) <= _MOST_WRITTEN:
        for row, column in np.argwhere(grid.notna()):
            bits = grid.to_numpy()[row, column]
            ink = "white" if norm(bits) < 0.6 else "black"
            ax.text(column, row, f"{bits:.1f}", va="center", color=ink, **style.TAG)
    style.label_layers_and_roles(ax, grid)
    return ax


@checked
def prediction_check(table: pd.DataFrame, kl: str = "kl", *, ax: Axes | None = None) -> Axes:
    """`predicted_kl` against the measured column `kl`, with a series for each `model`."""
    style.check_columns(table, ["predicted_kl"], kl)
    ax, values = style.axes(ax, (5.4, 5.0)), table[["predicted_kl", kl]].to_numpy()
    ends = np.array([values[values > 0].min() / 2, values.max() * 2])
    ax.fill_between(ends, ends / _FACTOR, ends * _FACTOR, color="0.92")
    ax.plot(ends, ends, **style.BOUND, label=f"equal; shaded: within a factor of {_FACTOR}")
    named = table if "model" in table else table.assign(model="recipes")
    for number, (name, rows) in enumerate(named.groupby("model", sort=False)):
        ax.plot(rows[kl], rows["predicted_kl"], **style.series(number), ls="", label=str(name))
    ax.set(xlim=ends, ylim=ends, xscale="log", xlabel=f"measured {style.AXIS_LABELS['kl']}")
    ax.set(ylabel=_VALUES["kl"])
    style.log_axis(ax)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
    style.legend(ax, loc="upper left")
    return ax


def draw_tried(
    ax: Axes, frontier: pd.DataFrame, tried: pd.DataFrame, current: int, size: float
) -> None:
    """Recipes beside the best possible, with a ring on the `current` one and a line at `size`."""
    ax.plot(frontier["bytes"] / 1e6, frontier["kl"], **style.BOUND, label="best predicted")
    mb, predicted = tried["bytes"] / 1e6, tried["predicted_kl"].clip(lower=LEAST_KL)
    ax.plot(mb, predicted, **style.series(0), ls="", label="tried: predicted", clip_on=False)
    if (measured := tried["kl"].clip(lower=LEAST_KL)).notna().any():
        ax.vlines(mb, predicted, measured, color="0.6", linewidth=1)
        ax.plot(mb, measured, **style.series(1), ls="", label="tried: measured")
    ring = mb.iloc[current], predicted.iloc[current]
    ax.plot(*ring, "o", markersize=12, mfc="none", color="black", clip_on=False)
    ax.axvline(size / 1e6, **style.GUIDE, label="size to allocate for")
    top = 2 * max(HARSH_KL, predicted.max(), measured.fillna(0).max())
    ax.axhspan(HARSH_KL, top, color="0.92")
    ax.set(xscale="log", xlabel="whole model (MB)", ylim=(LEAST_KL, top))
    ax.set(ylabel=f"KL (nats per token), from {LEAST_KL:g} up")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    style.log_axis(ax)
    style.legend(ax, loc="lower left")
