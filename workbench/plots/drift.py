"""What compression changes inside a model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_count
from workbench.inside import Drift
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Axis, Field, Panel, Scale, layer_rows

_DAMAGE = {
    "kl": "the compressed model",
    "kl_weights_only": "its weights, on the original routes",
    "kl_routes_only": "its routes, with the original weights",
}


@checked
def drift_by_layer(table: pd.DataFrame, value: str, *, ax: Axes | None = None) -> Axes:
    """Draw a column of `Drift.layers` tables, with a line for each of their `bits_per_weight`."""
    style.check_columns(table, ["layer", "bits_per_weight"], value)
    ax, table = style.layer_axes(ax, (6.0, 3.8), value), table.dropna(subset=value)
    for number, (bits, rows) in enumerate(table.groupby("bits_per_weight")):
        style.curve(ax, rows, "layer", value, **style.series(number), label=f"{bits:.2g} bits")
    if (chance := f"{value}_chance") in table:
        ax.plot(table.groupby("layer")[chance].mean(), **style.BOUND, label="unrelated routers")
    if chance in table and (table[value] > 0).all():
        style.log_axis(ax)
    else:
        ax.axhline(0, **style.GUIDE, label="the original")
    if (table[value] % 1 == 0).all():
        ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    style.legend(ax, **style.BESIDE)
    return ax


@checked
def damage(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the KL of `Drift.row()`s by `bits_per_weight`, and its parts: weights and routes."""
    style.check_columns(table, ["bits_per_weight", "kl"])
    ax, table = style.axes(ax), table.sort_values("bits_per_weight")
    bits = table["bits_per_weight"]
    ax.set(xlabel="bits per weight, as written", ylabel=style.label("kl"))
    for number, (column, label) in enumerate(_DAMAGE.items()):
        if column in table:
            style.curve(ax, table, "bits_per_weight", column, **style.series(number), label=label)
    fourfold = table["kl"].iloc[0] * 4.0 ** (bits.iloc[0] - bits)
    ax.plot(bits, fourfold, **style.BOUND, label="theory for smooth errors: a quarter per bit")
    style.log_axis(ax)
    ax.set_ylim(bottom=ax.get_ylim()[0] / 3)
    style.legend(ax, loc="lower left")
    return ax


@checked
def flip_map(drift: Drift, start: int = 0, count: int = 48, *, ax: Axes | None = None) -> Axes:
    """Draw how many experts each of `count` tokens changed, in each layer."""
    if not drift.flips:
        raise InputError("this model has no experts")
    check_count("count", count)
    if not 0 <= start < len(drift.tokens):
        raise InputError(f"there is no token {start}; they are 0 to {len(drift.tokens) - 1}")
    flips = np.stack(list(drift.flips.values()))
    field, scale = Field("experts changed", flips, 0), Scale.ink(max(int(flips.max()), 2))
    panel = Panel("", layer_rows(drift.flips), Axis(), [field], scale)
    tokens, shown = list(drift.tokens["token"]), slice(start, start + count)
    return draw_panel(style.axes(ax, (9.0, 3.4)), panel, tokens, shown=shown)
