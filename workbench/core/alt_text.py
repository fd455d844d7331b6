"""A figure in words, for a reader who cannot see it: what is drawn against what, and how far."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

_MOST_NAMED = 8


def describe(figure: Figure) -> str:
    """
    >>> ax = Figure().subplots()
    >>> _ = ax.plot([2, 4], [0.33, 0.015], label="ours"), ax.set(xlabel="bits", ylabel="KL")
    >>> describe(ax.figure)
    'Plot of KL against bits: ours goes from 0.33 to 0.015.'
    """
    drawn = [ax for ax in figure.axes if ax.has_data() and ax.get_label() != "<colorbar>"]
    count = f"{len(drawn)} panels." * (len(drawn) > 1)
    parts = [figure.get_suptitle(), count, *map(_panel, drawn)]
    return " ".join(" ".join(parts).replace(r"\$", "$").split())


def install() -> None:
    """From now on, each figure that this kernel shows carries its description."""

    def bundle(figure: Figure, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        try:
            return {}, {"image/png": {"alt": describe(figure)}}
        except (TypeError, ValueError):  # values that are not numbers; the report names its section
            return {}, {}

    Figure._repr_mimebundle_ = bundle  # type: ignore[attr-defined]


def _panel(ax: Axes) -> str:
    title = " ".join(ax.get_title(side) for side in ("left", "center", "right")).strip()
    bars = [bars for bars in ax.containers if isinstance(bars, BarContainer)]
    maps = [m for m in (*ax.images, *ax.collections) if np.ndim(m.get_array()) == 2]  # type: ignore[arg-type]
    facts = {}
    for image in maps:
        scale = image.colorbar.long_axis.get_label_text() if image.colorbar else ""
        facts[scale or "the value"] = _span(image.get_array())
    for number, group in enumerate(bars):
        facts[_name(group, f"bar set {number + 1}" if bars[1:] else "the length")] = _span(
            group.datavalues
        )
    for line in ax.lines:
        y = np.asarray(line.get_ydata())
        if (name := _name(line, "the line" * (len(ax.lines) == 1))) and y.dtype.kind in "fiu":
            y = y[np.isfinite(y)]
            is_curve = len(y) and line.get_transform() is ax.transData
            facts[name] = f" goes from {y[0]:.3g} to {y[-1]:.3g}" if is_curve else ""
    facts |= {name: "" for name in ax.get_legend_handles_labels()[1] if name not in facts}
    kind = "Heat map" if maps else "Bar chart" if bars else "Plot"
    sides = [_side(ax.yaxis), _side(ax.xaxis)]
    if bars and bars[0].orientation == "horizontal":
        sides.reverse()
    what = (" by " if maps or bars else " against ").join(filter(None, sides))
    listed = "; ".join([name + fact for name, fact in facts.items()][:_MOST_NAMED])
    return (
        kind
        + f" “{title}”" * bool(title)
        + f" of {what}" * bool(what)
        + f": {listed}" * bool(listed)
        + "."
    )


def _name(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _span(values: ArrayLike | None) -> str:
    known: NDArray[Any] = np.ma.masked_invalid(np.ma.asarray(values, float)).compressed()
    if not len(known):
        return ""
    low, high = known.min(), known.max()
    return f" is {low:.3g}" if low == high else f" ranges from {low:.3g} to {high:.3g}"


def _side(axis: Axis) -> str:
    """Its label or, where it has none, the names along it."""
    names = [
        text for tick in axis.get_ticklabels() if any(map(str.isalpha, text := tick.get_text()))
    ]
    listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
    return str(axis.get_label_text() or listed)
