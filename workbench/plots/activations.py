"""Outlier channels, and massive activations."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.core.arguments import checked
from workbench.inside.activations import MASSIVE_OVER_MEDIAN, Activations
from workbench.plots import style


@checked
def channels(activations: Activations, matrix: str, *, ax: Axes | None = None) -> Axes:
    """Draw the largest magnitude and the RMS of each input channel of one matrix."""
    seen, ax = activations.of(matrix), style.axes(ax, (8.0, 3.4))
    for number, (label, sizes) in enumerate({"largest": seen.peak, "RMS": seen.rms}.items()):
        ax.plot(sizes, style.MARKERS[number], color=style.COLORS[number], ms=2.5, label=label)
    ax.axhline(float(np.median(seen.rms)), **style.BOUND, label="median RMS")
    ax.set(xlabel="input channel", ylabel="magnitude (the model's units)")
    ax.set_title(style.literal(activations.catalog.find(matrix).name), fontsize="medium")
    style.log_axis(ax)
    style.legend(ax, **style.BESIDE)
    return ax


@checked
def massive(stream: pd.DataFrame | Activations, *, ax: Axes | None = None) -> Axes:
    """Draw `Activations.stream`: each layer's largest output, on first tokens and on the others."""
    stream = stream.stream if isinstance(stream, Activations) else stream
    style.check_columns(stream, ["layer", "position"], "over_median")
    ax = style.layer_axes(ax, (6.4, 3.8), "largest output (times the layer's median)")
    for number, (later, rows) in enumerate(stream.groupby(stream["position"] > 0)):
        label = "any later token" if later else "the first token"
        ax.plot(rows.groupby("layer")["over_median"].max(), **style.series(number), label=label)
    ax.axhline(MASSIVE_OVER_MEDIAN, **style.BOUND, label="massive, if also over 100")
    style.log_axis(ax)
    style.legend(ax, **style.BESIDE)
    return ax
