"""The inside of a GGUF file, and what conversion does to GLM-DSA."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from workbench.core.arguments import checked
from workbench.core.errors import check_choice
from workbench.plots import style

KINDS = dict(zip(("key", "tensor table", "tensor", "preamble"), style.COLORS, strict=False))
KINDS["padding"] = "0.5"
_ALTERNATE_ALPHA = (1.0, 0.6)
_BYTES_PER_LINE = 16


@checked
def byte_map(
    spans: pd.DataFrame, part: int = 1, *, mark: str | None = None, ax: Axes | None = None
) -> Axes:
    """One part of a `GgufFile.byte_map()` as a strip, with the span named `mark` pointed out."""
    style.check_columns(spans, ["part", "kind", "start", "bytes"])
    check_choice("part", part, spans["part"].unique().tolist())
    spans = spans[spans["part"] == part]
    ax = style.axes(ax, (9.0, 2.2))
    for kind, rows in spans.groupby("kind", sort=False):
        colors = [(KINDS[str(kind)], _ALTERNATE_ALPHA[n % 2]) for n in range(len(rows))]
        ax.broken_barh(
            rows[["start", "bytes"]].to_numpy().tolist(), (0, 1), facecolors=colors, lw=0
        )
    for start, size in spans.loc[spans["name"] == mark, ["start", "bytes"]].to_numpy():
        ax.plot([start, start + size], [1.12] * 2, color="black", linewidth=2, clip_on=False)
        ax.plot(start + size / 2, 1.25, "v", color="black", clip_on=False)
    end = (spans["start"] + spans["bytes"]).max()
    ax.set(
        xlim=(spans["start"].min(), end), ylim=(0, 1.4), yticks=[], xlabel="position in the file"
    )
    ax.xaxis.set_major_formatter(EngFormatter("B"))
    totals = spans.groupby("kind", sort=False)["bytes"].sum()
    patches = [Patch(color=KINDS[str(k)], label=f"{k}: {size:,} B") for k, size in totals.items()]
    ax.legend(handles=patches, fontsize="small", **style.BESIDE)
    return ax


def hex_dump(caption: str, data: bytes) -> str:
    lines = [caption, ""]
    for at in range(0, len(data), _BYTES_PER_LINE):
        row = data[at : at + _BYTES_PER_LINE]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
        lines.append(f"{row.hex(' '):{3 * _BYTES_PER_LINE}} {text}")
    return "\n".join(lines)


def draw_bytes(ax: Axes, caption: str, data: bytes) -> None:
    ax.axis("off")
    dump = style.literal(hex_dump(caption, data))
    ax.text(0, 1, dump, va="top", family="monospace", size=9.5, in_layout=False)


@checked
def indexer_map(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """An `indexer_table`: each shared layer is joined to the full layer whose pick it reuses."""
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
