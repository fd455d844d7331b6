"""The Step35 reference graph: load it, trace it, change it, and read its gates and routes."""

from workbench.graph.config import Config, Layer, Rope
from workbench.graph.language_model import Cache
from workbench.graph.step35 import Block, Step35
from workbench.graph.trace import Trace
from workbench.inside.changes import (
    Change,
    Clamp,
    DropExpert,
    Edit,
    ForceGate,
    Lora,
    Steer,
    TopK,
    Window,
    ZeroRouterBias,
    control_vectors,
)
from workbench.inside.drift import Drift, drift
from workbench.inside.heads import Heads, read_heads
from workbench.inside.routes import Routes, domain_texts, read_routes, survey_routes
from workbench.inside.what_if import Effect, what_if
from workbench.models.graph_loading import load, load_config, load_layer
