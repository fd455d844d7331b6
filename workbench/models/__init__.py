"""Open checkpoints, run models and score them."""

from workbench.hub import sample_model
from workbench.models.checkpoint import Checkpoint, open_checkpoint
from workbench.models.evaluation import Evaluation, evaluate
from workbench.models.model import Model, load_model
from workbench.models.texts import Text, default_texts

__all__ = [
    "Checkpoint",
    "Evaluation",
    "Model",
    "Text",
    "default_texts",
    "evaluate",
    "load_model",
    "open_checkpoint",
    "sample_model",
]
