"""The weights themselves."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from workbench.core.arguments import checked
from workbench.core.errors import InputError
from workbench.plots import style
from workbench.weights import Matrix

_MOST_NUMBERED = 64


@checked
def heatmap(
    weight: Any, title: str = "", *, limit: float | None = None, ax: Axes | None = None
) -> Axes:
    """Colour each weight, from -limit to limit. A small matrix shows numbers, not a scale.

    `weight` is a `Matrix`, or any array or tensor with rows and columns.
    """
    values = _as_array(weight)
    limit = limit or float(np.abs(values).max()) or 1.0
    ax = style.axes(ax, (4.0, 3.4))
    image = draw_weights(ax, values, limit)
    ax.set(title=style.literal(title), xlabel="input", ylabel="output")
    if values.size > _MOST_NUMBERED:
        ax.figure.colorbar(image, ax=ax, label="weight")
        return ax
    ax.set(xticks=range(values.shape[1]), yticks=range(values.shape[0]))
    for (row, column), value in np.ndenumerate(values):
        ink = "white" if abs(value) > 0.6 * limit else "black"
        ax.text(column, row, f"{round(value, 2) + 0.0:g}", ha="center", va="center", color=ink)
    return ax


def _as_array(weight: Any) -> NDArray[Any]:
    given = weight.weight if isinstance(weight, Matrix) else weight
    if torch.is_tensor(given):
        given = given.detach().cpu().double()
    try:
        values = np.asarray(given, float)
    except (TypeError, ValueError, KeyError):
        raise InputError(f"heatmap: need numbers; got a {type(given).__name__}") from None
    if values.ndim != 2 or not values.size:
        raise InputError(f"heatmap: need rows and columns; got shape {values.shape}")
    return values


def draw_weights(ax: Axes, values: Any, limit: float) -> AxesImage:
    return ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit, interpolation="nearest")
