"""The Step35 reference graph: load it, trace it and change it. It also gives `inside`'s names."""

from workbench.graph.config import Config, Layer, Rope
from workbench.graph.language_model import Cache
from workbench.graph.step35 import Block, Step35
from workbench.inside import *  # noqa: F403
from workbench.models.graph_loading import load, load_config, load_layer
