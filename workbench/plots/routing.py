"""Which experts tokens go to, and how that compares with chance."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from workbench.core import display
from workbench.core.arguments import checked
from workbench.inside import Routes
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Axis, Field, Panel, Scale, layer_rows

_RATIOS = {1 / 8: "1/8 or less", 1 / 2: "1/2", 1: "1: chance", 2: "2", 8: "8 or more"}


@checked
def route_map(routes: Routes, *, ax: Axes | None = None) -> Axes:
    """Draw each token's first expert in each layer. Neighbours of one tint share an expert."""
    ax = style.axes(ax, (9.0, 1.6 + 0.25 * len(routes.stages)))
    return draw_panel(ax, route_panel(routes), list(routes.tokens["token"]))


def route_panel(routes: Routes) -> Panel:
    first = Field("first expert", [s.choice[:, 0] for s in routes.stages.values()], 0, written=True)
    scale = Scale(display.TINTS, cycle=True)
    return Panel("Each token's first expert", layer_rows(routes.stages), Axis(), [first], scale)


@checked
def decision(routes: Routes, layer: int, token: int = -1, *, ax: Axes | None = None) -> Axes:
    """Draw one token's router scores, with and without bias, and the chosen experts' weights."""
    table = routes.decision(layer, token)
    chosen = table.dropna(subset="choice")
    ax = style.axes(ax, (8.0, 3.4))
    colors = np.where(table["choice"].isna(), "0.75", style.COLORS[5])
    ax.bar(table["expert"], table["score"], color=colors)
    biased = table["biased_score"].replace(-np.inf, np.nan)
    ax.plot(table["expert"], biased, "D", color="black", markersize=4, label="score + bias")
    ax.axhline(chosen["biased_score"].min(), **style.GUIDE, label="cut-off")
    tops = chosen[["score", "biased_score"]].max(axis=1)
    for expert, top, weight in zip(chosen["expert"], tops, chosen["weight"], strict=True):
        ax.annotate(
            f"×{weight:.2f}", (expert, top), (0, 5), textcoords="offset points", **style.TAG
        )
    for expert, score in table.loc[biased.isna(), ["expert", "score"]].to_numpy():
        ax.annotate("dropped", (expert, score), (0, 3), textcoords="offset points", **style.TAG)
    ax.margins(y=0.2)
    ax.set(xlabel="expert", ylabel="router score (bars)", xlim=(-0.7, len(table) - 0.3))
    ax.xaxis.set_major_locator(MaxNLocator(16, integer=True))
    shown = style.literal(repr(display.whole_tokens(routes.tokens["token"])[token]))
    ax.set_title(f"Layer {layer} on {shown}; × marks a weight", fontsize="medium")
    style.legend(ax, **style.BESIDE)
    return ax


def _ratio_map(ax: Axes, ratios: pd.DataFrame, what: str, xlabel: str, ylabel: str) -> Axes:
    least, most = min(_RATIOS), max(_RATIOS)
    shown = ratios.clip(least, most).to_numpy(float)
    image = ax.imshow(shown, "RdBu_r", LogNorm(least, most), **style.RASTER)
    ax.set_facecolor("0.6")
    bar = ax.figure.colorbar(image, ax=ax, label=f"{what}, over chance")
    bar.set_ticks(list(_RATIOS), labels=list(_RATIOS.values()))
    bar.minorticks_off()
    every = -(-len(ratios) // 16)
    ax.set_yticks(range(0, len(ratios), every), map(style.literal, ratios.index[::every]))
    ax.xaxis.set_major_locator(MaxNLocator(16, integer=True))
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


@checked
def expert_load(experts: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw `Routes.experts()`: each expert's share of its layer's picks, over an even share."""
    style.check_columns(experts, ["layer", "expert", "share", "share_chance"])
    ratios = experts.assign(ratio=experts["share"] / experts["share_chance"])
    grid = ratios.pivot_table("ratio", "layer", "expert")
    return _ratio_map(style.axes(ax, (8.0, 3.6)), grid, "load", "expert", "layer")


@checked
def specialisation(routes: Routes, layer: int, *, ax: Axes | None = None) -> Axes:
    """Draw each expert's load on each text, over an even share."""
    shares = routes.by_text(layer)
    ax = style.axes(ax, (8.0, 2.8))
    ax.set_title(f"layer {layer}", fontsize="medium")
    return _ratio_map(ax, shares * shares.shape[1], "load", "expert", "text")


@checked
def coactivation(routes: Routes, layer: int, *, ax: Axes | None = None) -> Axes:
    """Draw how often two experts serve one token, over what their loads alone would give."""
    ax = style.axes(ax, (6.0, 4.6))
    ax.set_title(f"layer {layer}", fontsize="medium")
    return _ratio_map(ax, routes.coactivation(layer), "tokens in common", "expert", "expert")


@checked
def by_layer(table: pd.DataFrame, value: str, *, ax: Axes | None = None) -> Axes:
    """Draw a column of `Routes.table()`, with its chance level."""
    style.check_columns(table, ["layer"], value)
    ax = style.layer_axes(ax, (6.0, 3.6), value)
    style.curve(ax, table, "layer", value, **style.series(0), label="measured")
    if (chance := f"{value}_chance") in table:
        ax.plot(table["layer"], table[chance], **style.BOUND, label="chance")
        style.legend(ax)
    ax.set_ylim(0, 1.1 * ax.get_ylim()[1])
    return ax


@checked
def expert_health(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw `Routes.table()`'s smallest and largest expert output norm, over the median."""
    style.check_columns(table, ["layer", "largest_norm", "smallest_norm"])
    ax = style.layer_axes(ax, (6.0, 3.6), "output norm over the median")
    for number, which in enumerate(("largest", "smallest")):
        style.curve(ax, table, "layer", f"{which}_norm", **style.series(number), label=which)
    ax.axhline(1, **style.BOUND, label="median expert")
    style.log_axis(ax)
    ax.set_ylim(bottom=min(ax.get_ylim()[0], 0.5))  # so that a tick lies below 1
    style.legend(ax)
    return ax
