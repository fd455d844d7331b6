"""The figures of the page, drawn from finished tables."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.plots import style

_KL = style.AXIS_LABELS["kl"]


def axes(title: str = "", size: tuple[float, float] = (8.0, 4.6)) -> Axes:
    """Return the axes of a new figure, which pyplot does not keep or show."""
    figure = Figure(size, layout="constrained")
    figure.suptitle(style.literal(title))
    return figure.subplots()


def parts(table: pd.DataFrame, by: str, wholes: "pd.Series[float]") -> Figure:
    """Draw each file's bytes and KL for each `part`, and the KL of its `wholes` as a line."""
    names, files = list(table["part"].unique()), list(table["file"].unique())
    figure = Figure((9.0, 1.5 + len(names) * (0.12 + 0.13 * len(files))), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    height = 0.8 / len(files)
    for number, file in enumerate(files):
        rows, color = table[table["file"] == file], style.series(number)["color"]
        places = [names.index(part) - 0.4 + height * (number + 0.5) for part in rows["part"]]
        label = " " + style.literal(file)  # a legend drops a label that starts with an underscore
        left.barh(places, rows["bytes"] / 1e6, height, color=color, label=label)
        right.barh(places, rows["kl"], height, xerr=rows["kl_se"], color=color)
        right.axvline(wholes[file], **style.BOUND | {"color": color})
    left.set_yticks(range(len(names)), map(style.literal, names), fontsize="small")
    left.set(xlabel="size in the file (MB)", ylabel=by, ylim=(len(names) - 0.5, -0.5))
    right.set(xlabel=_KL, xlim=(0, None))
    right.locator_params("x", nbins=6)
    right.set_title("that part alone; dashed: all parts", fontsize="medium")
    figure.legend(loc="outside upper left", ncols=min(len(files), 3), fontsize="small")
    return figure


def sizes(curve: pd.DataFrame, measured: pd.DataFrame, target: float) -> Figure:
    """Draw the expected KL against size, with the KL that was `measured` on each text."""
    ax = axes()
    ax.plot(curve["bytes"] / 1e6, curve["kl"], color="black", label="expected")
    for number, row in enumerate(measured.to_dict("records")):
        mb, look = row["bytes"] / 1e6, style.series(number)
        ax.plot(mb, row["kl"], **look, ls="", label=f"measured on {row['text']}, ±1 standard error")
        ax.errorbar(mb, row["kl"], row["kl_se"], fmt="none", color=look["color"])
    ax.axhline(target, **style.BOUND, label=f"the aim: {target:g}")
    ax.set(xlabel="file size (MB)", ylabel=_KL)
    style.log_axis(ax)
    ax.grid(color="0.92")
    style.legend(ax)
    return figure_of(ax)


def figure_of(ax: Axes) -> Figure:
    assert isinstance(ax.figure, Figure)
    return ax.figure
