"""Packets: what survives a lossy link, and how long sending takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from workbench import link
from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.link.transfer import Repair
from workbench.plots import style

_SPANS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_SPANS |= {"year": 31_557_600, "century": 3_155_760_000}


@checked
def recovery(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw a `recovery_table`: theory as lines, and simulation as points with 95 % intervals."""
    style.check_columns(table, ["code", "data", "total", "loss", "simulated", "low", "high"])
    ax = style.axes(ax, (8.5, 4.2))
    losses = np.linspace(0, table["loss"].max(), 200)
    for number, (_, rows) in enumerate(table.groupby(["code", "data", "total"], sort=False)):
        code, data, total = rows[["code", "data", "total"]].iloc[0]
        look, x, y = style.series(number), 100 * rows["loss"], 100 * rows["simulated"]
        theory = [100 * link.recovery_probability(data, total, loss, code) for loss in losses]
        ax.plot(100 * losses, theory, color=look["color"], linewidth=1.2)
        ax.vlines(x, 100 * rows["low"], 100 * rows["high"], color=look["color"], linewidth=1)
        ax.plot(x, y, **look, linestyle="", label=f"{code}, {data:,} + {total - data:,}")
    ax.axhline(99, **style.GUIDE, label="99 %")
    ax.set(xlabel="packets lost (%)", ylabel="transfers that arrive whole (%)", ylim=(-2, 103))
    ax.set_title("Lines: theory. Points: the real decoder, with 95 % intervals", fontsize="medium")
    style.legend(ax, **style.BESIDE, title="code, data + parity")
    return ax


@checked
def airtime(times: Mapping[str, link.Airtime], *, ax: Axes | None = None) -> Axes:
    """Draw named transfers' time on air, and their time with the duty cycle's silences."""
    if not times:
        raise InputError("there is no transfer to draw")
    ax = style.axes(ax, (9.0, 1.4 + 0.4 * len(times)))
    places = range(len(times))
    on_air, elapsed = zip(*((time.on_air, time.elapsed) for time in times.values()), strict=True)
    ax.hlines(places, on_air, elapsed, color="0.7")
    ax.plot(on_air, places, **style.series(0), linestyle="", label="on air")
    ax.plot(elapsed, places, **style.series(1), linestyle="", label="with the duty cycle")
    ax.set(xscale="log", xlabel="time (logarithmic)", ylim=(len(times) - 0.5, -0.5))
    low, high = ax.get_xlim()
    ticks = {name: span for name, span in _SPANS.items() if low <= span <= high}
    if len(ticks) > 1:
        ax.set_xticks(list(ticks.values()), [f"1 {name}" for name in ticks])
        ax.minorticks_off()
    else:
        ax.set_xlabel("time (seconds)")
    ax.set_yticks(places, map(style.literal, times))
    ax.grid(axis="x", color="0.92")
    style.legend(ax, **style.BESIDE)
    return ax


def draw_repair(figure: Figure, repair: Repair) -> None:
    plan = repair.plan
    before, after = style.mosaic_axes(figure, (10, 5), "ba", sharey=True)
    _draw_bodies(before, repair.bodies, repair.arrived, "what arrived")
    _draw_bodies(after, repair.bodies[: plan.data], repair.known, "the data after repair")
    before.axhline(plan.data - 0.5, color=style.COLORS[5], linewidth=2)
    before.set(ylim=(plan.total - 0.5, -0.5), ylabel="packet (parity below the blue line)")
    after.axhspan(plan.data - 0.5, plan.total - 0.5, color="white")
    if plan.blocks > 1:
        blocks = before.secondary_yaxis("right")
        blocks.set_ticks(
            range(plan.total), [str(n % plan.blocks) for n in range(plan.total)], size=7
        )
        blocks.set_ylabel("the packet's block")
    figure.suptitle(str(repair))


def _draw_bodies(ax: Axes, rows: NDArray[Any], present: NDArray[Any], title: str) -> None:
    """Draw packet bodies as rows of grey bytes, with the absent ones struck out."""
    ax.imshow(np.where(present[:, None], rows, np.nan), "gray", vmin=0, vmax=255, **style.RASTER)
    ax.set_facecolor(style.COLORS[4])
    for index in np.flatnonzero(~present):
        ax.text(rows.shape[1] / 2, float(index), "missing", va="center", **style.TAG)
    ax.set(title=title, xlabel="byte of the packet's body")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
