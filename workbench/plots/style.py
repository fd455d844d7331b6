"""Colours, labels and axis helpers that the plots share."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from workbench.core import display
from workbench.core.errors import InputError, check_choice, printable

# Okabe and Ito's colours, which colour-blind readers can tell apart; markers say it again.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
BOUND: dict[str, Any] = {"color": "0.35", "linestyle": "--", "linewidth": 1.2}
GUIDE: dict[str, Any] = {"color": "0.35", "linestyle": ":", "linewidth": 1.2}
RASTER: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest"}
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
TAG: dict[str, Any] = {"ha": "center", "fontsize": "x-small"}
MOST_NAMED_TOKENS, _SOME_TOKENS, _MOST_CRISP_TOKENS = 48, 32, 200
_BARS, _LEGEND_LETTERS = "\n± 1 standard error", 32

AXIS_LABELS = {
    "weight_error": "weight error (share of the weights' norm)",
    "output_error": "output error (share of the outputs' norm)",
    "kl": "KL from the original (nats per token)",
    "kl_difference": "KL minus the baseline's (nats per token)",
    "loss_difference": "loss minus the baseline's (nats per token)",
    "perplexity": "perplexity",
    "top1_agreement": "same top token (share of tokens)",
    "stable_rank": "stable rank (components)",
    "rank_for_90_percent": "rank that keeps 90 % of the energy",
    "error_at_break_even": "least weight error at break-even rank",
    "load_entropy": "entropy of the load (bits)",
    "router_entropy": "entropy of one token's scores (bits)",
    "repeat_rate": "picks repeated (share)",
    "text_bits": "information on the text (bits)",
    "route_flips": "picks that changed expert (share)",
    "gate_drift": "mean change of a gate (0 to 1)",
    "attention_change": "attention that moved (share)",
    "starved_experts": "experts left with under half their load",
    "moved_by_bias": "picks changed by the bias (share)",
}


def axes(ax: Axes | None, size: tuple[float, float] = (7.0, 4.2)) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    return ax


def mosaic_axes(
    figure: Figure, size: tuple[float, float], mosaic: str, **options: Any
) -> list[Axes]:
    """Size a figure, and return its axes in the order in which `mosaic` names them."""
    figure.set(size_inches=size, layout_engine="constrained")
    return list(figure.subplot_mosaic(mosaic, **options).values())


def layer_axes(ax: Axes | None, size: tuple[float, float], value: str) -> Axes:
    """Return axes for `value`, a label or a column's name, against the layer's number."""
    ax = axes(ax, size)
    ax.set(xlabel="layer", ylabel=label(value))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def label(column: str) -> str:
    return AXIS_LABELS.get(column, literal(column))


def series(number: int) -> dict[str, Any]:
    return {
        "color": COLORS[number % len(COLORS)],
        "marker": MARKERS[number % len(MARKERS)],
        "markersize": 5,
    }


def curve(ax: Axes, rows: pd.DataFrame, x: str, y: str, **look: Any) -> None:
    """Plot column `y` against `x`, with error bars from `x_se` or `y_se` if the rows have them.

    Label the axes first, since this adds to the label what the bars are.
    """
    (line,) = ax.plot(rows[x], rows[y], **look)
    for side, (column, axis) in enumerate([(x, ax.xaxis), (y, ax.yaxis)]):
        error = np.asarray(rows.get(f"{column}_se", np.nan), float)
        if not (known := np.isfinite(error)).any():
            continue
        centres = rows[[x, y]].to_numpy(float)[known]
        ends = np.stack([centres, centres], 1)
        ends[:, :, side] += np.outer(error[known], [-1, 1])
        ax.add_collection(LineCollection(ends.tolist(), color=line.get_color(), lw=1), False)
        # A bar that nearly reaches 0 would stretch a log axis without end. It runs off the edge.
        low = ends[:, 0, side]
        ends[(low > 0) & (low < centres[:, side] / 10), 0, side] = 0
        ax.update_datalim(ends.reshape(-1, 2))
        axis.set_label_text(axis.get_label_text().removesuffix(_BARS) + _BARS)


def chance_line(axis: Axis, level: float, label: str, look: dict[str, Any]) -> None:
    """Draw a level that lies above the data. One far above is only named, so the data keep room."""
    if level > 10 * axis.get_data_interval()[1]:
        axis.axes.plot([], [], " ", label=f"{label}: {level:.2g}, off the chart")
    else:
        line = axis.axes.axvline if isinstance(axis, XAxis) else axis.axes.axhline
        line(level, **look, label=label)


def literal(text: object) -> str:
    """Escape text, so that matplotlib reads no formula in it and SVG allows each character.

    A character that the font lacks is spelled by its code, which says more than an empty box.
    """
    lines = "\n".join(map(printable, str(text).split("\n"))).replace("$", r"\$")
    if lines.isascii():
        return lines
    drawable = _glyphs(tuple(rcParams["font.family"]))
    spelled = (c if c.isascii() or ord(c) in drawable else ascii(c)[1:-1] for c in lines)
    return display.in_order("".join(spelled))


@cache
def _glyphs(families: tuple[str, ...]) -> set[int]:
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families)
    return {code for path in paths for code in font_manager.get_font(path).get_charmap()}


def headline(figure: Figure, caption: object) -> None:
    """Write an explorer's caption at the top of its figure."""
    lines = textwrap.fill(str(caption), int(11.5 * figure.get_figwidth()))
    figure.suptitle(literal(lines), x=0.01, ha="left", size="medium")


def token_axis(axis: Axis, tokens: Sequence[str], label: str = "token") -> None:
    """Name the tokens along an axis. Of a long passage, name some, with their positions."""
    names = [name[:12] for name in display.token_labels(tokens)]
    places = range(len(names))
    if len(names) > MOST_NAMED_TOKENS:
        places, label = places[:: -(-len(names) // _SOME_TOKENS)], f"{label} (position and text)"
        names = [f"{place} {names[place].strip()}" for place in places]
    axis.set_ticks(places, map(literal, names), fontsize=7.5, rotation=90 * isinstance(axis, XAxis))
    axis.set_label_text(label)


def token_image(ax: Axes, grid: NDArray[Any], **colors: Any) -> AxesImage:
    """Draw a grid as an image. Many columns are blended, or some would be skipped."""
    rows, columns = grid.shape
    image = ax.imshow(grid, **colors, **RASTER, visible=columns <= _MOST_CRISP_TOKENS)
    if not image.get_visible():
        tall = grid.repeat(-(-columns // rows), 0)  # so that only columns blend
        blend: dict[str, Any] = {"interpolation": "hanning", "interpolation_stage": "rgba"}
        ax.imshow(tall, extent=image.get_extent(), **colors | RASTER | blend)
    return image


def log_axis(ax: Axes, side: str = "y") -> None:
    """Make an axis logarithmic, with plain numbers, and more of them when it spans little."""
    ax.set(**{f"{side}scale": "log"})
    axis, (low, high) = (ax.yaxis, ax.get_ylim()) if side == "y" else (ax.xaxis, ax.get_xlim())
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    if high < 5 * low:  # or there might be no tick at all
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:g}"))
    axis.set_minor_formatter(NullFormatter())


def legend(ax: Axes, **placement: Any) -> None:
    # Labels are passed outright, or one that starts with an underscore would be dropped.
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()) for line in lines]
    if "bbox_to_anchor" in placement:  # beside the axes, a long name would take their room
        labels = [textwrap.fill(each, _LEGEND_LETTERS, break_on_hyphens=False) for each in labels]
    ax.legend(lines, [*map(literal, labels)], **{"fontsize": "small", **placement})


def check_columns(table: pd.DataFrame, columns: Iterable[str], *values: str) -> None:
    """Refuse a table that lacks one of the columns, or whose `values` are not numbers."""
    for column in (*columns, *values):
        if column not in table or table[column].isna().all():
            filled = ", ".join(map(str, table.dropna(axis=1, how="all").columns))
            hint = " (it needs a calibration)" if column == "output_error" else ""
            raise InputError(f"the table has no {column}{hint}; it has {filled}")
    numbers = list(table.infer_objects().select_dtypes("number"))
    for value in values:
        check_choice("the column to draw", value, numbers)
