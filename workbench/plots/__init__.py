"""Finished numbers in, matplotlib axes out. Each plot takes `ax`, and none calls `show`."""

from workbench.plots.activations import channels, massive
from workbench.plots.attention import (
    attention_map,
    first_token,
    gate_distribution,
    gate_map,
    loss_change,
)
from workbench.plots.drift import damage, drift_by_layer, flip_map
from workbench.plots.files import (
    bits_map,
    byte_map,
    error_budget,
    file_frontier,
    indexer_map,
    type_map,
)
from workbench.plots.link import airtime, recovery
from workbench.plots.matrices import frontier, heatmap, layer_map, rank_error, spectrum
from workbench.plots.recipes import prediction_check, recipe_map, recipe_scores
from workbench.plots.routing import (
    by_layer,
    coactivation,
    decision,
    expert_health,
    expert_load,
    route_map,
    specialisation,
)
from workbench.plots.tokenizers import merge_costs, waterfall
