"""Calibrated GGUF files: the types chosen, and the KL beside llama-quantize's."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from workbench.checkpoints.names import layer_and_role
from workbench.convert import CalibratedGguf
from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.ggufio import GgufFile
from workbench.plots import style
from workbench.plots.layer_grid import LayerGrid
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Field, Panel, Scale

_FILES = {
    "llama-quantize": ("llama-quantize, with an imatrix", 1, "-"),
    "workbench": ("workbench compress, as GGUF", 0, "-"),
    ".wbk": (".wbk: storage only, decoded to run", 2, "--"),
}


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
    style.check_columns(table, ["method", "setting", "bytes", "kl", "kl_se"])
    ax, table = style.axes(ax), table.assign(mb=table["bytes"] / 1e6).sort_values("mb")
    for method, (label, number, line) in _FILES.items():
        if len(rows := table[table["method"] == method]):
            look = style.series(number)
            ax.plot(rows["mb"], rows["kl"], **look, linestyle=line, label=label)
            ax.errorbar(rows["mb"], rows["kl"], rows["kl_se"], fmt="none", color=look["color"])
    for row in table[table["method"] == "llama-quantize"].to_dict("records"):
        place, name = (row["mb"], row["kl"]), style.literal(row["setting"])
        side, gap = ("right", -5) if "+" in name else ("left", 5)  # a smaller twin of its neighbour
        ax.annotate(name, place, (gap, 4), textcoords="offset points", size="x-small", ha=side)
    ax.set(xlabel="file size (MB)", ylabel=style.AXIS_LABELS["kl"])
    ax.margins(x=0.15, y=0.1)
    style.log_axis(ax)
    ax.grid(color="0.92")
    style.legend(ax, loc="lower left")
    return ax
