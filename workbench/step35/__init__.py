"""The Step35 reference graph: load it, trace it, change it, and read its gates and routes."""

from workbench.step35.adapters import Lora, Steer, control_vectors
from workbench.step35.block import Block, Cache
from workbench.step35.changes import (
    Change,
    Clamp,
    DropExpert,
    Edit,
    ForceGate,
    TopK,
    Window,
    ZeroRouterBias,
)
from workbench.step35.comparing import Drift, drift
from workbench.step35.config import Config, Layer, Rope
from workbench.step35.effects import Effect, what_if
from workbench.step35.graph import Step35
from workbench.step35.heads import Heads, read_heads
from workbench.step35.loading import load, load_config, load_layer
from workbench.step35.recording import domain_texts, read_routes, survey_routes
from workbench.step35.routes import Routes
from workbench.step35.trace import Trace

__all__ = [
    "Block",
    "Cache",
    "Change",
    "Clamp",
    "Config",
    "Drift",
    "DropExpert",
    "Edit",
    "Effect",
    "ForceGate",
    "Heads",
    "Layer",
    "Lora",
    "Rope",
    "Routes",
    "Steer",
    "Step35",
    "TopK",
    "Trace",
    "Window",
    "ZeroRouterBias",
    "control_vectors",
    "domain_texts",
    "drift",
    "load",
    "load_config",
    "load_layer",
    "read_heads",
    "read_routes",
    "survey_routes",
    "what_if",
]
