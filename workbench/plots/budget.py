"""Where a compressed model's bits went, and where its error comes from."""

import textwrap
from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.plots import style
from workbench.plots.tradeoffs import draw_frontier

_MOST_BARS = 20


@checked
def bits_map(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Bits per weight of each rounded tensor in a `.wbk` file's table, by layer and role."""
    style.check_columns(table, ["layer", "role", "coding", "bits_per_weight"])
    ax = style.axes(ax, (8.0, 4.6))
    rounded = table[table["coding"] == "rounded"].fillna({"layer": -1})
    grid = rounded.pivot_table("bits_per_weight", "role", "layer", sort=False).sort_index(axis=1)
    image = ax.imshow(grid, cmap="viridis", **style.RASTER)
    ax.figure.colorbar(image, ax=ax, label="bits per weight, as written")
    style.label_layers_and_roles(ax, grid)
    return ax


@checked
def error_budget(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The most harmful groups of a `weights.error_budget`, beside the whole model's KL."""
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


def draw_sizes_tried(ax: Axes, scores: pd.DataFrame, bits: float, most_bits: float) -> None:
    """KL against size with a curve for each text, on scales that seldom move."""
    draw_frontier(ax, scores.rename(columns={"text": "method", "bytes": "setting"}), "kl")
    ax.axvline(bits, **style.GUIDE, label="this size")
    ax.set(title="sizes tried so far", xlim=(0, most_bits + 1))
    ax.set_ylim(min(1e-3, scores["kl"].min() / 2) or None, max(3, 2 * scores["kl"].max()))
    style.log_axis(ax)
    style.legend(ax)


def draw_texts(ax: Axes, texts: Mapping[str, str]) -> None:
    """Labelled texts at the foot of the figure, where `ax` keeps room for them."""
    lines = (textwrap.fill(f"{label:>9}: {text!r}", 125) for label, text in texts.items())
    ax.set_axis_off()
    ax.figure.text(0.02, 0.03, style.literal("\n".join(lines)), family="monospace", size=9)
