"""Plots of whole files: their bytes, each tensor's bits or type, and where the KL comes from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from workbench.checkpoints.names import layer_and_role
from workbench.convert import CalibratedGguf
from workbench.core.arguments import checked
from workbench.core.errors import InputError, check_choice, printable
from workbench.ggufio import GgufFile
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Axis, Field, LayerGrid, Panel, Scale

_MOST_BARS = 20
_FILES = {
    "llama-quantize": ("llama-quantize, with an imatrix", 1, "-"),
    "like": ("its types, with our values", 3, ":"),
    "workbench": ("workbench compress, as GGUF", 0, "-"),
    ".wbk": (".wbk: storage only, decoded to run", 2, "--"),
}
_KINDS = dict(zip(("key", "tensor table", "tensor", "preamble"), style.COLORS, strict=False))
_KINDS["padding"] = "0.5"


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


@checked
def type_map(table: pd.DataFrame | GgufFile | CalibratedGguf, *, ax: Axes | None = None) -> Axes:
    """Draw the type of each matrix in a GGUF file, or in the table of one, by layer and role."""
    if isinstance(table, CalibratedGguf):
        table = table.tensors
    elif isinstance(table, GgufFile):
        table = table.tensor_table()
    if {"name", "shape", "bytes"} <= set(table):
        table = table.assign(
            **pd.DataFrame(map(layer_and_role, table["name"]), table.index, ["layer", "role"]),
            bits_per_weight=8 * table["bytes"].astype(float) / table["shape"].map(math.prod),
        )
    style.check_columns(table, ["layer", "role", "type", "bits_per_weight"])
    if (rounded := table[table["type"] != "F32"]).empty:
        raise InputError("every tensor is F32, so there are no types to draw")
    return draw_panel(style.axes(ax, (8.0, 4.6)), type_panel({(): LayerGrid(rounded)}))


def type_panel(grids: Mapping[tuple[Any, ...], LayerGrid]) -> Panel:
    """Colour each grid's types on one scale, from the narrowest type to the widest."""
    tensors = pd.concat(grid.table for grid in grids.values())
    bits = tensors.groupby("type")["bits_per_weight"].min().sort_values()
    order = {type: number for number, type in enumerate(bits.index)}
    numbers = {
        k: grid.read("type", "first").map(order.get).astype(float) for k, grid in grids.items()
    }
    fields = [
        Field("", numbers, 0, unit="type, and its bits per weight"),
        Field("type", {key: grid.texts("type") for key, grid in grids.items()}, written=True),
    ]
    names = [f"{type}, {each:.3g}" for type, each in bits.items()]
    scale = Scale(colormaps["viridis"](np.linspace(0, 1, len(names))).tolist(), names=names)
    first = next(iter(grids.values()))
    return Panel("", first.rows, first.columns, fields, scale)


@checked
def file_frontier(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw KL against file size, for one text of a table from benchmarks/calibrated_gguf.py."""
    style.check_columns(table, ["method", "setting", "bytes", "kl"])
    ax, table = style.axes(ax), table.assign(mb=table["bytes"] / 1e6).sort_values("mb")
    ax.set(xlabel="file size (MB)", ylabel=style.label("kl"))
    for method, (label, number, line) in _FILES.items():
        if len(rows := table[table["method"] == method]):
            style.curve(ax, rows, "mb", "kl", **style.series(number), linestyle=line, label=label)
    for row in table[table["method"] == "llama-quantize"].to_dict("records"):
        place, name = (row["mb"], row["kl"]), style.literal(row["setting"])
        side, gap = ("right", -5) if "+" in name else ("left", 5)  # a smaller twin of its neighbour
        ax.annotate(name, place, (gap, 4), textcoords="offset points", size="x-small", ha=side)
    ax.margins(x=0.15, y=0.1)
    style.log_axis(ax)
    ax.grid(color="0.92")
    style.legend(ax)
    return ax


@checked
def byte_map(
    spans: pd.DataFrame, part: int = 1, *, mark: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw one part of a `GgufFile.byte_map()` as a strip, and point at the span named `mark`."""
    style.check_columns(spans, ["part", "kind", "name", "start", "bytes"])
    check_choice("part", part, spans["part"].unique().tolist())
    spans = spans[spans["part"] == part]
    panel = span_panel("", spans, [{"name": name} for name in spans["name"]])
    return draw_panel(style.axes(ax, (9.0, 2.2)), panel, picks={"name": mark})


def span_panel(title: str, spans: pd.DataFrame, picks: Sequence[Mapping[str, Any]]) -> Panel:
    """Return rows of a byte map as a strip. Each has its `picks`."""
    labels = [printable(f"{kind} {name}").strip() for kind, name in spans[["kind", "name"]].values]
    edges = [*spans["start"], (spans["start"] + spans["bytes"]).max()]
    kinds = list(spans["kind"].unique())
    fields = [Field("", spans["kind"].map(kinds.index), 0)]
    fields += [Field("bytes", spans["bytes"], 0), Field("from byte", spans["start"], 0)]
    scale = Scale([_KINDS[kind] for kind in kinds], names=kinds)
    return Panel(title, Axis("", [""]), Axis("", labels, picks=picks, edges=edges), fields, scale)


@checked
def indexer_map(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw an `indexer_table`, joining each shared layer to the layer whose indexer it uses."""
    style.check_columns(table, ["layer", "role", "uses"])
    ax = style.layer_axes(ax, (10.0, 1.9), "")
    ax.hlines(np.zeros(len(table)), table["uses"].astype(int), table["layer"], color="0.6")
    for number, (role, rows) in enumerate(table.groupby("role")):
        look = style.series(number)
        look["fillstyle"] = "full" if role == "full" else "none"
        label = f"{'own' if role == 'full' else str(role)} indexer: {len(rows)} layers"
        ax.plot(rows["layer"], [0] * len(rows), **look, ls="", label=label)
    ax.set(yticks=[], ylim=(-0.5, 1.2))
    style.legend(ax, loc="upper left", ncols=2)
    return ax
