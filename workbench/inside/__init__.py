"""Look inside any model: its heads, routes and activations, and what a change does to them."""

from workbench.graph.trace import Trace
from workbench.inside.activations import Activations, read_activations
from workbench.inside.adapters import Lora, Steer, control_vectors
from workbench.inside.changes import (
    Change,
    Clamp,
    DropExpert,
    Edit,
    ForceGate,
    ShutHead,
    TopK,
    Window,
    ZeroRouterBias,
)
from workbench.inside.drift import Drift, drift
from workbench.inside.heads import Heads, read_heads
from workbench.inside.routes import Routes, domain_texts, read_routes, survey_routes
from workbench.inside.token_kl import TokenKl, token_kl
from workbench.inside.what_if import Effect, what_if
