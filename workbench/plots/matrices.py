"""Plots of matrices: their weights, their spectra, and what is lost against rank or bytes."""

import itertools
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Field, LayerGrid, Panel, Scale
from workbench.weights import Matrix, Spectrum

_MOST_NUMBERED = 64
# A family of methods, known by how its name starts, looks the same in every plot.
_FAMILIES = {".wbk": 0, "entropy-coded": 0, "llama.cpp": 1, "rounding": 2, "GPTQ": 3}
_FAMILIES |= {"SVD": 4, "whitened SVD": 5}


@checked
def heatmap(
    weight: Any, title: str = "", *, limit: float | None = None, ax: Axes | None = None
) -> Axes:
    """Colour each weight, from -limit to limit. A small matrix shows numbers, not a scale.

    `weight` is a `Matrix`, or any array or tensor with rows and columns.
    """
    values = _as_array(weight)
    limit = limit or float(np.abs(values).max()) or 1.0
    ax = style.axes(ax, (4.0, 3.4))
    image = draw_weights(ax, values, limit)
    ax.set(title=style.literal(title), xlabel="input", ylabel="output")
    if values.size > _MOST_NUMBERED:
        ax.figure.colorbar(image, ax=ax, label="weight")
        return ax
    ax.set(xticks=range(values.shape[1]), yticks=range(values.shape[0]))
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if abs(value) > 0.6 * limit else "black"
        ax.text(column, row, f"{round(value, 2) + 0.0:g}", ha="center", va="center", color=ink)
    return ax


def _as_array(weight: Any) -> NDArray[Any]:
    given = weight.weight if isinstance(weight, Matrix) else weight
    if torch.is_tensor(given):
        given = given.detach().cpu().double()
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError, KeyError):
        raise InputError(f"heatmap: need numbers; got a {type(given).__name__}") from None
    if values.ndim != 2 or not values.size:
        raise InputError(f"heatmap: need rows and columns; got shape {values.shape}")
    return values


def draw_weights(ax: Axes, values: Any, limit: float) -> AxesImage:
    return ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")


@checked
def spectrum(spectrum: Spectrum, *, ax: Axes | None = None) -> Axes:
    """Draw singular values beside those of noise with the same shape and energy."""
    ax = style.axes(ax)
    numbers = np.arange(1, len(spectrum.values) + 1)
    ax.plot(numbers, spectrum.values, color=style.COLORS[0], linewidth=2, label="this matrix")
    noise = spectrum.random().values
    ax.plot(numbers, noise, **style.BOUND, label="random matrix (Marchenko-Pastur)")
    even = spectrum.break_even_rank
    ax.axvline(even, **style.GUIDE, label=f"break-even rank, {even:.0f}")
    ax.set(title=style.literal(spectrum.name), xlabel="component, strongest first")
    ax.set(ylabel="singular value (units of the weights)", xlim=(0, None), ylim=(0, None))
    style.legend(ax)
    return ax


@checked
def layer_map(
    table: pd.DataFrame, value: str = "error_at_break_even", *, ax: Axes | None = None
) -> Axes:
    """Draw a column of a `spectrum_table` by layer and role. Experts of one stack are averaged."""
    style.check_columns(table, ["layer", "role"], value)
    table = table.dropna(subset=["layer", value]).sort_values("role", kind="stable")
    grid = LayerGrid(table, range(int(table["layer"].min()), int(table["layer"].max()) + 1))
    values, levels, title = grid.read(value, "mean"), [], ""
    high = float(values.max().max())
    if (chance := f"random_{value}") in table:
        levels = table[chance].round(3).unique().tolist()
        high = np.ceil(2 * max(high, *levels)) / 2  # so that most models get the same scale
        title = "Black lines on the scale: random matrices of the same shapes"
    field, scale = Field(style.label(value), values), Scale.of("viridis", 0, high)
    ax = style.axes(ax, (9.0, max(3.4, 1.2 + 0.3 * len(values))))
    bar = draw_panel(ax, Panel(title, grid.rows, grid.columns, [field], scale)).images[0].colorbar
    assert bar
    for level in levels:
        bar.ax.axhline(level, color="black", linewidth=1.5)
    return ax


@checked
def rank_error(table: pd.DataFrame, spectrum: Spectrum, *, ax: Axes | None = None) -> Axes:
    """Draw a sweep's weight error by rank, and the least possible for the matrix and for noise."""
    style.check_columns(table, ["method", "rank", "weight_error"])
    ax = style.axes(ax)
    ax.set(xlabel="rank (components kept)", ylabel=style.label("weight_error"))
    for number, (method, rows) in enumerate(
        table.dropna(subset="rank").groupby("method", sort=False)
    ):
        rows = rows.sort_values("rank")
        style.curve(ax, rows, "rank", "weight_error", **style.series(number), ls="", label=method)
    ax.plot(spectrum.floor, color="black", linewidth=1, label="least possible (Eckart-Young)")
    ax.plot(spectrum.random().floor, **style.BOUND, label="least possible for a random matrix")
    even = spectrum.break_even_rank
    ax.axvline(even, **style.GUIDE, label=f"break-even rank, {even:.0f}")
    ax.set(title=style.literal(spectrum.name), xlim=(0, None), ylim=(0, None))
    style.legend(ax)
    return ax


@checked
def frontier(
    table: pd.DataFrame,
    value: str = "weight_error",
    *,
    bound: pd.DataFrame | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a column of a `sweep` or `compare` table against bits per weight, one curve per method.

    The table must be of one text. Several matrices are averaged, each counting equally. A column
    of standard errors, such as `kl_se`, gives error bars.
    `bound` is a `weights.rate_distortion` table, for output errors.
    """
    own_axes, ax = ax is None, style.axes(ax, (9.0, 4.6))
    draw_frontier(ax, table, value)
    if bound is not None:
        style.check_columns(bound, ["bits_per_weight"], value)
        ax.set(xlim=ax.get_xlim(), ylim=(ax.get_ylim()[0] / 2, ax.get_ylim()[1]))
        label = "best possible for Gaussian weights"
        ax.plot(bound["bits_per_weight"], bound[value], **style.BOUND, label=label)
    if "matrix" in table:
        names = table["matrix"].unique()
        ax.set_title(
            style.literal(names[0]) if len(names) == 1 else f"mean of {len(names)} matrices"
        )
    style.legend(ax, **(style.BESIDE if own_axes else {}))
    return ax


def draw_frontier(ax: Axes, table: pd.DataFrame, value: str) -> None:
    style.check_columns(table, ["method", "setting", "bits_per_weight"], value)
    if "text" in table and table["text"].nunique() > 1:
        raise InputError(
            "the table has several texts; draw one, as in table[table.text == 'prose']"
        )
    numbers = _series_numbers([str(method) for method in table["method"].unique()])
    ax.set(xlabel="bits per weight, as written", ylabel=style.label(value))
    for method, rows in table.groupby("method", sort=False):
        # Rows of one setting share a text, so averaging them does not shrink their errors.
        drawn = rows.filter(["bits_per_weight", value, f"{value}_se"])
        points = drawn.groupby(rows["setting"].to_numpy()).mean().sort_values("bits_per_weight")
        # Settings without a number in common are separate formats, not points along a curve.
        named = "rank" in rows and rows[["rank", "bits"]].isna().all(axis=None)
        look = style.series(numbers[str(method)])
        if named:
            look.update(linestyle="", markersize=7)
        style.curve(ax, points, "bits_per_weight", value, **look, label=method)
        if named:
            for setting, x, y, *_ in points.itertuples():
                ax.annotate(
                    style.literal(setting),
                    (x, y),
                    (6, 2),
                    textcoords="offset points",
                    fontsize="x-small",
                    bbox={"color": "white", "alpha": 0.7, "pad": 0.5},
                )
    if value != "top1_agreement" and "_difference" not in value and (table[value] > 0).any():
        style.log_axis(ax)
    ax.margins(x=0.08)
    ax.grid(color="0.92")
    _draw_bounds(ax, table, value)


def _series_numbers(methods: list[str]) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for start, number in _FAMILIES.items():
        first = next((method for method in methods if method.startswith(start)), None)
        if first and number not in numbers.values():
            numbers[first] = number
    spare = (number for number in itertools.count() if number not in numbers.values())
    return numbers | {method: next(spare) for method in methods if method not in numbers}


def _draw_bounds(ax: Axes, table: pd.DataFrame, value: str) -> None:
    if value in ("weight_error", "output_error"):
        style.chance_line(ax.yaxis, 1, "storing nothing", style.GUIDE)
    if value == "weight_error":
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
        bits = np.linspace(*ax.get_xlim())
        ax.plot(bits, 2.0**-bits, **style.BOUND, label="best possible for Gaussian noise")
    elif value == "kl" and "uniform_kl" in table:
        style.chance_line(ax.yaxis, table["uniform_kl"].mean(), "guessing uniformly", style.GUIDE)
    elif value == "perplexity" and "reference_perplexity" in table:
        ax.axhline(table["reference_perplexity"].mean(), **style.BOUND, label="the original")
    elif value == "top1_agreement":
        ax.axhline(1, **style.BOUND, label="the original")
    elif value.endswith("_difference"):
        ax.axhline(0, **style.BOUND, label="the baseline")
