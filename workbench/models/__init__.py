"""Open checkpoints, run models and score them."""

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.checkpoints.open import open_checkpoint
from workbench.core.hub import sample_model
from workbench.models.evaluation import Evaluation, evaluate
from workbench.models.load import load_model
from workbench.models.model import Model
from workbench.models.tasks import TaskEvaluation, evaluate_task
from workbench.models.texts import Text, default_texts
