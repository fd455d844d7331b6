"""The inside of a GGUF file, and what conversion does to GLM-DSA."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.core.errors import check_choice, printable
from workbench.plots import style
from workbench.plots.panels import draw_panel
from workbench.plots.scene import Axis, Field, Panel, Scale

_KINDS = dict(zip(("key", "tensor table", "tensor", "preamble"), style.COLORS, strict=False))
_KINDS["padding"] = "0.5"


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
