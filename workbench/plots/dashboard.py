"""The matrix explorer's picture: a backdrop that stays, and the marks of one setting on it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from numpy.typing import NDArray

from workbench.plots import style
from workbench.plots.matrices import draw_frontier, draw_weights

CORNER = 24
_MOST_BITS, _LEAST_ERROR, _MOST_ERROR = 12.0, 2e-3, 2.0


@dataclass(frozen=True)
class Backdrop:
    """What stays as the sliders move. `next_tokens` are the original's odds after `passage`."""

    name: str
    curves: pd.DataFrame
    error: str
    corner: NDArray[Any]
    passage: str
    next_tokens: "pd.Series[float] | None"


@dataclass(frozen=True)
class Marks:
    label: str
    row: Mapping[str, Any]
    corner: NDArray[Any]
    next_tokens: NDArray[Any] | None


def draw_backdrop(figure: Figure, backdrop: Backdrop) -> None:
    # Placed by hand: a layout engine costs more than the rest of the drawing.
    figure.set_size_inches(10, 5.2)
    wide = backdrop.next_tokens is None
    curves = figure.add_axes((0.075, 0.1, 0.6 if wide else 0.44, 0.68))
    curves.set(xlim=(0, _MOST_BITS), ylim=(_LEAST_ERROR, _MOST_ERROR))  # for any slider's setting
    draw_frontier(curves, backdrop.curves, backdrop.error)
    curves.set_title(style.literal(backdrop.name), fontsize="medium")
    style.legend(curves, loc="lower left", fontsize=7.5)
    left = 0.75 if wide else 0.555
    for bottom, title in ((0.5, "original corner"), (0.15, "after the codec")):
        corner = figure.add_axes((left, bottom, 0.146, 0.28), xticks=[], yticks=[])
        corner.set_title(title, fontsize="medium")
        image = draw_weights(corner, backdrop.corner, _limit(backdrop))
    scale = figure.add_axes((left, 0.1, 0.146, 0.02))
    figure.colorbar(image, scale, orientation="horizontal", label="weight")
    if backdrop.next_tokens is not None:
        odds = figure.add_axes((0.83, 0.1, 0.15, 0.68), xlim=(0, 1), xlabel="probability")
        places = np.arange(len(backdrop.next_tokens))
        odds.barh(places - 0.2, backdrop.next_tokens, 0.4, color="0.65", label="original")
        odds.barh([0], [0], 0.4, color=style.COLORS[0], label="changed")
        odds.set_yticks(
            places, [style.literal(repr(token)) for token in backdrop.next_tokens.index]
        )
        odds.tick_params("y", labelsize="small")
        odds.set_ylim(len(places) - 0.4, -0.6)
        odds.set_title(
            style.literal(f"token after\n{'...' + backdrop.passage[-18:]!r}"), fontsize="medium"
        )
        odds.legend(loc="lower right", fontsize="small")


def draw_marks(figure: Figure, backdrop: Backdrop, marks: Marks) -> list[Artist]:
    curves, _, corner, _, *odds = figure.axes
    row = marks.row
    # A setting that is off the chart sits on its edge; the caption has its true numbers.
    x = min(row["bits_per_weight"], _MOST_BITS)
    y = np.clip(row[backdrop.error], _LEAST_ERROR, _MOST_ERROR)
    artists: list[Artist] = [
        *curves.plot(
            x, y, "o", markersize=14, color="black", fillstyle="none", mew=2, clip_on=False
        ),
        draw_weights(corner, marks.corner, _limit(backdrop)),
        figure.text(0.02, 0.975, style.literal(_caption(marks)), va="top", linespacing=1.5),
    ]
    if marks.next_tokens is not None:
        places = np.arange(len(marks.next_tokens)) + 0.2
        artists.append(
            odds[0].hlines(places, 0, marks.next_tokens, color=style.COLORS[0], linewidth=19)
        )
    return artists


def _limit(backdrop: Backdrop) -> float:
    return float(np.abs(backdrop.corner).max()) or 1.0


def _caption(marks: Marks) -> str:
    row = marks.row
    saving = f"{row['compression']:.1f}x smaller" if row["compression"] > 1 else "NOTHING SAVED"
    size = f"{row['bytes']:,} bytes, {row['bits_per_weight']:.2f} bits per weight, {saving}"
    errors = f"Weight error {row['weight_error']:.3f}"
    if not np.isnan(row["floor"]):
        errors += f" (least possible at this rank: {row['floor']:.3f})"
    if row["scored_on"]:
        errors += f"; output error {row['output_error']:.3f} on {row['scored_on']} text"
    lines = [f"Circled: {marks.label}; {size}", "; ".join(filter(None, [errors, row["note"]]))]
    if "kl" in row:
        lines.append(
            f"Whole model, on a passage of {row['tokens']} tokens: KL {row['kl']:.4f} nats, "
            f"same top token {row['top1_agreement']:.0%} of the time"
        )
    return "\n".join(lines)
