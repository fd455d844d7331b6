"""Singular values of one matrix, and their summary over a whole model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.core.arguments import checked
from workbench.plots import style
from workbench.weights import Spectrum


@checked
def spectrum(spectrum: Spectrum, *, ax: Axes | None = None) -> Axes:
    """Singular values beside those of noise with the same shape and energy."""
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
    """A column of a `spectrum_table` by layer and role. Experts of one stack are averaged."""
    style.check_columns(table, ["layer", "role"], value)
    grid = table.pivot_table(value, "role", "layer", dropna=True)
    first, last = int(table["layer"].min()), int(table["layer"].max())
    grid = grid.reindex(columns=range(first, last + 1))
    ax = style.axes(ax, (9.0, max(3.4, 1.2 + 0.3 * len(grid))))
    extent = (first - 0.5, last + 0.5, len(grid) - 0.5, -0.5)
    image = ax.imshow(grid.to_numpy(float), cmap="viridis", aspect="auto", vmin=0, extent=extent)
    ax.set_yticks(range(len(grid)), [style.literal(role) for role in grid.index])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="layer")
    bar = ax.figure.colorbar(image, ax=ax, label=style.label(value))
    if (chance := f"random_{value}") in table:
        levels = table[chance].round(3).unique()
        # In steps of a half, so that most models get the same scale.
        image.set_clim(0, np.ceil(2 * max(grid.max().max(), levels.max())) / 2)
        for level in levels:
            bar.ax.axhline(level, color="black", linewidth=1.5)
        ax.set_title(
            "Black lines on the scale: random matrices of the same shapes", fontsize="medium"
        )
    return ax
