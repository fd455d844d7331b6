"""Finished numbers in, matplotlib axes out. Each plot takes `ax`, and none calls `show`."""

from workbench.plots.attention import (
    attention_map,
    first_token,
    gate_distribution,
    gate_map,
    loss_change,
)
from workbench.plots.budget import bits_map, error_budget
from workbench.plots.calibrated import file_frontier, type_map
from workbench.plots.drift import damage, drift_by_layer, flip_map
from workbench.plots.gguf import byte_map, indexer_map
from workbench.plots.link import airtime, recovery
from workbench.plots.matrices import heatmap
from workbench.plots.recipes import prediction_check, recipe_map
from workbench.plots.routing import (
    by_layer,
    coactivation,
    decision,
    expert_health,
    expert_load,
    route_map,
    specialisation,
)
from workbench.plots.spectra import layer_map, spectrum
from workbench.plots.tokenizers import merge_costs, waterfall
from workbench.plots.tradeoffs import frontier, rank_error
