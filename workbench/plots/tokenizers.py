"""Where a tokenizer's bytes go."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.plots import style

_COMPONENTS = ("settings", "vocabulary", "merges", "all again", "all in one")
_HATCHES = ("", "//", "", "..", "..")
_PAIR_BITS, _HEADING_ROWS = 48, 0.9


@checked
def waterfall(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw every level of a `level_table`, under the heading of its path, split by component."""
    style.check_columns(table, ["path", "level", "bytes"])
    ax = style.axes(ax, (8.5, 1.2 + 0.38 * len(table)))
    paths = pd.factorize(table["path"])[0]
    places, start = np.arange(len(table)) + _HEADING_ROWS * (paths + 1), np.zeros(len(table))
    alone = table.where(table["path"] == "self-contained")
    for component, color, hatch in zip(_COMPONENTS, style.COLORS, _HATCHES, strict=False):
        if component in alone and alone[component].notna().any():
            size = alone[component].fillna(0).to_numpy(float) / 1000
            ax.barh(places, size, 0.7, start, color=color, hatch=hatch, ec="white", label=component)
            start += size
    ends = table["bytes"].to_numpy(float) / 1000
    ax.barh(places, ends - start, 0.7, start, color="0.5", label="not split by part")
    for place, end, total in zip(places, ends, table["bytes"], strict=True):
        ax.text(end, float(place), f" {total:,} B", va="center", fontsize="small")
    for first in np.unique(paths, return_index=True)[1]:
        row = table.iloc[first]
        needs = f": the receiver needs {row['receiver_needs']}" if "receiver_needs" in row else ""
        heading = style.literal(f" {row['path']}{needs}")
        ax.text(0, places[first] - _HEADING_ROWS, heading, va="center", size="small", weight="bold")
    ax.set_yticks(places, map(style.literal, table["level"]))
    ax.set(xlabel="size (kB)", xlim=(0, 1.3 * ends.max()), ylim=(places[-1] + 0.5, -0.5))
    ax.legend(fontsize="small", loc="lower right")
    return ax


@checked
def merge_costs(
    table: pd.DataFrame, first: int = 0, count: int = 16, *, ax: Axes | None = None
) -> Axes:
    """Draw some rows of a `merge_table`, against the original layout and against a blind guess."""
    style.check_columns(table, ["merge", "left", "right", "bits"])
    rows = table.iloc[first : first + count]
    if rows.empty:
        raise InputError(f"there is no merge {first}; they are 0 to {len(table) - 1}")
    ax = style.axes(ax, (6.5, 4.6))
    ax.barh(rows["merge"], rows["bits"], 0.7, color=style.COLORS[2])
    ax.axvline(_PAIR_BITS, **style.BOUND, label="two 3-byte ids")
    parts = pd.concat([table["left"], table["right"]])
    symbols = parts.nunique() - parts.drop_duplicates().isin(table["left"] + table["right"]).sum()
    blind = 2 * np.log2(symbols + rows["merge"].to_numpy(float))
    ax.plot(blind, rows["merge"], **style.GUIDE, label="any two tokens so far")
    names = (f"{left[-14:]!r} + {right[:14]!r}" for left, right in rows[["left", "right"]].values)
    ax.set_yticks(rows["merge"], map(style.literal, names), fontsize="small")
    ax.set(xlabel="bits in the new capsule", xlim=(0, 1.05 * max(_PAIR_BITS, rows["bits"].max())))
    ax.set_ylim(rows["merge"].max() + 0.6, first - 2.6)
    ax.set_title(f"merges {first:,} to {rows['merge'].max():,}", fontsize="medium")
    style.legend(ax, loc="upper left", ncols=2, fontsize="x-small")
    return ax
