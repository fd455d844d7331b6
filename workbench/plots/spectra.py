"""Singular values of one matrix, and their summary over a whole model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.plots import style
from workbench.plots.layer_grid import LayerGrid
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Field, Panel, Scale
from workbench.weights import Spectrum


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
