"""Where a compressed model's bits went, and where its error comes from."""

import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.plots import style
from workbench.plots.layer_grid import LayerGrid
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Field, Panel, Scale

_MOST_BARS = 20


@checked
def bits_map(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the bits per weight of a `.wbk` file's rounded tensors, by layer and role."""
    style.check_columns(table, ["layer", "role", "coding", "bits_per_weight"])
    if (rounded := table[table["coding"] == "rounded"]).empty:
        raise InputError("no tensor is rounded, so there are no bits to draw")
    return draw_panel(style.axes(ax, (8.0, 4.6)), bits_panel(LayerGrid(rounded)))


def bits_panel(grid: LayerGrid) -> Panel:
    bits = grid.read("bits_per_weight", "mean")
    field = Field("bits per weight", bits, 2, written=True, unit="as written")
    scale = Scale.of("viridis", float(bits.min().min()), float(bits.max().max()))
    return Panel("", grid.rows, grid.columns, [field], scale)


@checked
def error_budget(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the most harmful groups of a `weights.error_budget`, beside the whole model's KL."""
    style.check_columns(table, ["kl", "kl_alone", "kl_restored"])
    top, ax = table.head(_MOST_BARS), style.axes(ax, (8.0, 4.8))
    bars = {
        "with only this compressed": top["kl_alone"],
        "won back by restoring only this": top["kl"] - top["kl_restored"],
    }
    for number, (label, lengths) in enumerate(bars.items()):
        places = [row + 0.4 * number - 0.2 for row in range(len(top))]
        ax.barh(places, lengths, 0.4, color=style.COLORS[number], label=label)
    ax.axvline(top["kl"].iloc[0], **style.BOUND, label="the whole compressed model")
    ax.set_yticks(range(len(top)), map(style.literal, top.iloc[:, 0]), fontsize="small")
    ax.set(xlabel=style.AXIS_LABELS["kl"], ylim=(len(top) - 0.5, -0.5))
    ax.legend(fontsize="small", loc="lower center")
    return ax
