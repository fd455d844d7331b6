"""From what the user gave to a model that can run."""

from workbench.models.graph_backend import as_graph
from workbench.models.model import ModelSource, load_model

__all__ = ["ModelSource", "as_graph", "load_model"]
