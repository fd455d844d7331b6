"""Draw a `Scene`, or one of its panels, with matplotlib."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import axis as mpl_axis
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from workbench.core import display
from workbench.plots import style
from workbench.plots.scene import Axis, Field, Panel, Scale, Scene

Picks = Mapping[str, Any]
Grids = Sequence[tuple[Field, NDArray[Any]]]

_INCHES, _NOTE_COLUMNS, _MOST_WRITTEN, _MOST_WORDS = 11, 130, 1000, 2
_CORNER: dict[str, Any] = {"marker": [(0, 0), (1, 0), (0, -1), (0, 0)], "mew": 0, "ls": ""}
_FRAME: dict[str, Any] = {"fill": False, "lw": 1.4, "clip_on": False, "zorder": 3}
_FRAME["path_effects"] = [withStroke(linewidth=3, foreground="white")]


def draw_scene(figure: Figure, scene: Scene, picks: Picks) -> None:
    """Fill a figure with the scene's panels, and its notes below them."""
    layout: list[Any] = [*scene.layout] or [[n] for n in range(len(scene.panels))]
    heights = [max(_height(scene.panels[n]) for n in row) for row in layout]
    notes = [f"{name}: {text}" for name, text in scene.notes.items()]
    notes += [p.notes[p.values.index(picks[p.name])] for p in scene.picks if p.notes]
    lines = [textwrap.fill(line, _NOTE_COLUMNS) for note in notes for line in note.split("\n")]
    foot = "\n".join(lines)
    layout.append([-1] * len(layout[0]))
    heights.append(0.15 * (foot.count("\n") + 1))
    size = _INCHES, 0.5 + sum(heights) + (1.0 if scene.tokens else 0.7) * (len(layout) - 1)
    figure.set(size_inches=size, layout_engine="constrained")
    mosaic = figure.subplot_mosaic(layout, height_ratios=heights)
    (below := mosaic.pop(-1)).set_axis_off()
    below.text(0, 1, style.literal(foot), va="top", family="monospace", size=9, in_layout=False)
    start = picks.get("start")
    shown = slice(None) if start is None else slice(start, start + style.MOST_NAMED_TOKENS)
    for number, ax in mosaic.items():
        panel = scene.panels[number]
        draw_panel(ax, panel, scene.tokens, picks, slice(None) if panel.columns.labels else shown)


def draw_panel(
    ax: Axes,
    panel: Panel,
    tokens: Sequence[str] = (),
    picks: Picks | None = None,
    shown: slice = slice(None),
) -> Axes:
    """Draw the slice of a panel that `picks` select. Of its columns, draw those `shown`."""
    picks, tokens = picks or {}, display.whole_tokens(tokens)[shown]
    key = tuple(picks[name] for name in panel.by)
    fields = [
        (field, np.atleast_2d(field.slices[key])[:, shown])
        for field in panel.fields
        if key in field.slices
    ]
    row = panel.rows.picked(picks)
    column = panel.columns.picked(picks) if panel.columns.labels else picks.get("token")
    ax.set_title(style.literal(panel.title.format_map(picks)), fontsize="medium")
    if not fields:
        return ax
    if panel.columns.edges:
        _draw_spans(ax, panel, fields, column)
        return ax
    _label(ax.xaxis, panel.columns, tokens)
    if panel.kind == "bars":
        _draw_bars(ax, panel.scale, fields)
    else:
        _label(ax.yaxis, panel.rows, tokens)
        _draw_cells(ax, panel, fields, row)
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    if row is not None:
        ax.add_artist(Rectangle((left, row - 0.5), right - left, 1, **_FRAME))
    if column is not None:
        ax.add_artist(Rectangle((column - 0.5, bottom), 1, top - bottom, **_FRAME))
    return ax


def _height(panel: Panel) -> float:
    """Return a panel's height in inches. One of tokens by tokens spans its neighbours' rows."""
    if panel.kind == "bars" or panel.columns.edges or not panel.rows.labels:
        return 0.8 if panel.columns.edges else 1.5
    return min(0.8 + 0.16 * len(panel.rows.labels) * (1 + bool(panel.columns.labels)), 4.2)


def _label(axis: mpl_axis.Axis, along: Axis, tokens: Sequence[str]) -> None:
    if along.labels is None:
        style.token_axis(axis, tokens, along.name)
        return
    names = along.groups or along.labels
    runs = [[*run] for _, run in groupby(range(len(names)), names.__getitem__)]
    named = runs[:: 1 + len(runs) // 17] if along.name else runs  # numbers can be skipped
    axis.set_ticks(
        [np.mean(run) for run in named], [style.literal(names[run[0]]) for run in named], size=9
    )
    axis.set_label_text(along.name)
    for run in runs[1:] if along.groups else ():
        axis.axes.axhline(run[0] - 0.5, color="white", linewidth=1.5)


def _coloring(scale: Scale) -> dict[str, Any]:
    rgba, ends = colors.to_rgba_array(list(scale.colors)), (scale.low, scale.high)
    if scale.names or scale.cycle:
        return {"cmap": colors.ListedColormap(rgba), "vmin": -0.5, "vmax": len(rgba) - 0.5}
    norm = colors.LogNorm(*ends, clip=True) if scale.log else colors.PowerNorm(scale.power, *ends)
    clear = rgba[0, 3] < 1  # `Scale.ink`; on a page that is known to be white, it can go darker
    cmap = "Blues" if clear else colors.LinearSegmentedColormap.from_list("", rgba)
    return {"cmap": cmap, "norm": norm}


def _draw_cells(ax: Axes, panel: Panel, fields: Grids, picked: int | None) -> None:
    scale, first, values = panel.scale, fields[0][0], fields[0][1].astype(float)
    values = values % len(scale.colors) if scale.cycle else values
    image = style.token_image(ax, values, **_coloring(scale))
    if not scale.cycle:
        bar = ax.figure.colorbar(image, ax=ax, label=first.label, fraction=0.05, pad=0.02)
        if scale.names:
            bar.set_ticks(range(len(scale.names)), labels=[*map(style.literal, scale.names)])
        elif first.decimals == 0:
            bar.set_ticks(range(int(scale.low), int(scale.high) + 1))
    if panel.rows.labels is None:
        ax.set_facecolor("0.8")
        ax.text(0.98, 0.98, "grey: hidden", transform=ax.transAxes, ha="right", va="top", size=8)
    for field, grid in fields:
        if field.written:
            _write(ax, field, grid, image.to_rgba(values), picked)
        if field.mark is not None:
            marked = grid != "" if grid.dtype.kind in "OU" else abs(grid) >= field.mark
            _mark(ax, marked, panel.marks)


def _mark(ax: Axes, marked: NDArray[Any], meaning: str) -> None:
    """Put an orange corner on each marked cell, and a key beside the x label."""
    if marked.any():
        y, x = np.subtract(marked.nonzero(), 0.5)
        size, color = 12 if marked.shape[1] <= style.MOST_NAMED_TOKENS else 5, style.COLORS[1]
        ax.plot(x, y, **_CORNER, ms=size, color=color, scalex=False, scaley=False)
        place: Any = ("axes fraction", ax.xaxis.label)
        ax.annotate(f"◤ {meaning}", (1, 0), xycoords=place, ha="right", size=8, color=color)


def _write(
    ax: Axes, field: Field, grid: NDArray[Any], rgba: NDArray[Any], picked: int | None
) -> None:
    """Write a field in its cells. If it does not fit, write only the picked row, above them."""
    if grid.shape[1] > style.MOST_NAMED_TOKENS:
        return
    texts = grid.astype(str)
    if grid.dtype.kind not in "OU":
        texts = np.where(np.isnan(grid), "", np.char.mod(f"%.{field.decimals}f", grid))
    wide, tall = np.divide(ax.bbox.size, texts.shape[::-1]) * 72 / ax.figure.dpi
    lengths = np.char.str_len(texts)
    if tall >= 7 and wide >= 4.5 * lengths.max() and texts.size <= _MOST_WRITTEN:
        for row, column in np.argwhere(lengths):
            ink = "black" if rgba[row, column, :3] @ (0.3, 0.59, 0.11) > 0.49 else "white"
            ax.text(column, row, texts[row, column], color=ink, va="center", **style.TAG)
    elif picked is not None:
        words = [text.split() for text in texts[picked]]
        short = [" ".join(w[:_MOST_WORDS]) + " …" * (len(w) > _MOST_WORDS) for w in words]
        top = ax.secondary_xaxis("top")
        top.set_ticks(range(len(short)), short, rotation=90, fontsize=7.5)
        top.set_xlabel(f"{field.label}, in the framed row")


def _draw_bars(ax: Axes, scale: Scale, fields: Grids) -> None:
    first, (values,) = fields[0]
    edges = np.arange(len(values) + 1) - 0.5
    ax.set(xlim=edges[[0, -1]], ylabel=first.label)
    if scale.log and (values > 0).all():  # on which a bar would have no foot
        ax.plot(values, **style.series(0))
        style.log_axis(ax)
        return
    for color, part in zip(scale.colors, (values.clip(max=0), values.clip(min=0)), strict=True):
        ax.stairs(part, edges, fill=True, color=color)
    ax.axhline(0, color="black", linewidth=0.8)
    for field, (row,) in fields:
        if field.ticked:
            ax.plot(row, "k_", ms=9, label=field.name)
            style.legend(ax)
    least = 10 ** (1 - first.decimals)  # or rounding noise would fill the height
    ax.set_ylim(top=max(ax.get_ylim()[1], least))


def _draw_spans(ax: Axes, panel: Panel, fields: Grids, picked: int | None) -> None:
    edges, scale = np.asarray(panel.columns.edges), panel.scale
    kinds, sizes = (grid[0] for _, grid in fields[:2])
    spans, patches = np.column_stack([edges[:-1], sizes]), []
    for kind, (name, color) in enumerate(zip(scale.names, scale.colors, strict=True)):
        own = spans[kinds == kind]
        ax.broken_barh(own.tolist(), (0, 1), facecolors=[color, (color, 0.6)], lw=0)
        patches.append(Patch(color=color, label=f"{name}: {own[:, 1].sum():,} B"))
    if picked is not None:
        ends = spans[picked].cumsum()
        ax.plot(ends, [1.12] * 2, color="black", linewidth=2, clip_on=False)
        ax.plot(ends.mean(), 1.25, "v", color="black", clip_on=False)
    ax.set(xlim=(edges.min(), edges.max()), ylim=(0, 1.4), yticks=[], xlabel="position in the file")
    ax.xaxis.set_major_formatter(EngFormatter("B"))
    ax.legend(handles=patches, fontsize="small", **style.BESIDE)
