"""Alt text for matplotlib figures: their axes, series and ranges. Also an IPython extension."""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike, NDArray

_MOST_NAMED = 8
_NUMBER = re.compile(r"[-−+\d.,/% ]*(e[-−+]?\d+)?|.*mathdefault.*")


def describe(figure: Figure) -> str:
    """Return the figure's alt text.

    >>> ax = Figure().subplots()
    >>> _ = ax.plot([2, 4], [0.33, 0.015], label="ours"), ax.set(xlabel="bits", ylabel="KL")
    >>> describe(ax.figure)
    'Plot of KL against bits: ours goes from 0.33 to 0.015.'
    >>> ax = Figure().subplots()
    >>> _ = ax.plot([7, 3], ["a", "b"], "o", label="ours"), ax.set(xlabel="MB")
    >>> describe(ax.figure)
    'Plot of MB by a, b: ours ranges from 3 to 7.'
    """
    drawn = [ax for ax in figure.axes if ax.has_data() and ax.get_label() != "<colorbar>"]
    count = f"{len(drawn)} panels." * (len(drawn) > 1)
    parts = [figure.get_suptitle(), count, *map(_panel, drawn)]
    return " ".join(" ".join(parts).replace(r"\$", "$").split())


def load_ipython_extension(shell: Any) -> None:
    """Add alt text to the metadata of each figure that this shell displays."""

    def bundle(figure: Figure) -> tuple[dict[str, str], dict[str, Any]]:
        try:
            return {}, {"image/png": {"alt": describe(figure)}}
        except (TypeError, ValueError):  # values that are not numbers; the report names its section
            return {}, {}

    shell.display_formatter.mimebundle_formatter.for_type(Figure, bundle)


def _panel(ax: Axes) -> str:
    title = " ".join(ax.get_title(side) for side in ("left", "center", "right")).strip()
    maps = [m for m in (*ax.images, *ax.collections) if np.ndim(m.get_array()) == 2]  # type: ignore[arg-type]
    groups = [group for group in ax.containers if isinstance(group, BarContainer)]
    bars = {_name(group, "the length" * (len(groups) == 1)): group for group in groups}
    bars.pop("", None)  # many sets without names draw a shape, as in a violin
    facts = {name: _span(group.datavalues) for name, group in bars.items()}
    for image in maps:
        scale = image.colorbar.long_axis.get_label_text() if image.colorbar else ""
        facts[scale or "the value"] = _span(image.get_array())
    for line in ax.lines:
        if name := _name(line, "the line" * (len(ax.lines) == 1)):
            facts[name] = "" if maps else _trend(line, ax)
    facts |= {name: "" for name in ax.get_legend_handles_labels()[1] if name not in facts}
    sides = [_axis_name(ax.yaxis), _axis_name(ax.xaxis)]
    if not ax.get_ylabel() or any(group.orientation == "horizontal" for group in bars.values()):
        sides.reverse()
    what = (" against " if ax.get_ylabel() and not (maps or bars) else " by ").join(
        filter(None, sides)
    )
    listed = "; ".join([name + fact for name, fact in facts.items()][:_MOST_NAMED])
    words = ["Heat map" if maps else "Bar chart" if bars else "Plot"]
    words += [title and f" “{title}”", what and f" of {what}", listed and f": {listed}", "."]
    return "".join(words)


def _name(artist: Any, otherwise: str) -> str:
    label = str(artist.get_label() or "_")
    return otherwise if label.startswith("_") else label


def _trend(line: Line2D, ax: Axes) -> str:
    """Describe the line's values, unless its axis lists names and so has none."""
    across = not ax.get_ylabel() and ax.get_xlabel()
    values = np.asarray(line.get_xdata() if across else line.get_ydata())
    is_named = _names_along(ax.xaxis if across else ax.yaxis)
    if is_named or values.dtype.kind not in "fiu" or line.get_transform() is not ax.transData:
        return ""
    values = values[np.isfinite(values)]
    if across or line.get_linestyle() == "None" or not len(values) or values[0] == values[-1]:
        return _span(values)
    return f" goes from {values[0]:.3g} to {values[-1]:.3g}"


def _span(values: ArrayLike | None) -> str:
    known: NDArray[Any] = np.ma.masked_invalid(np.ma.asarray(values, float)).compressed()
    if not len(known):
        return ""
    low, high = known.min(), known.max()
    return f" is {low:.3g}" if low == high else f" ranges from {low:.3g} to {high:.3g}"


def _names_along(axis: Axis) -> list[str]:
    texts = (tick.get_text() for tick in axis.get_ticklabels())
    return [text for text in texts if not _NUMBER.fullmatch(text)]


def _axis_name(axis: Axis) -> str:
    """Return the axis' label, or else the names along it."""
    names = _names_along(axis)
    listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
    return str(axis.get_label_text() or listed)
