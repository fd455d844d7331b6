"""Finished numbers in, matplotlib axes out. Each plot takes `ax`, and none calls `show`."""

from workbench.plots.matrices import heatmap
from workbench.plots.spectra import layer_map, spectrum
from workbench.plots.tradeoffs import frontier, rank_error

__all__ = ["frontier", "heatmap", "layer_map", "rank_error", "spectrum"]
