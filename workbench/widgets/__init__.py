"""Interactive explorers. They only wire computations to plots."""

from workbench.widgets.activations import ActivationExplorer
from workbench.widgets.budget import BudgetExplorer
from workbench.widgets.calibrated import TypeExplorer
from workbench.widgets.capsule import CapsuleExplorer
from workbench.widgets.drift import DriftExplorer
from workbench.widgets.gates import GateExplorer
from workbench.widgets.gguf import GgufExplorer
from workbench.widgets.matrix import MatrixExplorer
from workbench.widgets.packets import PacketExplorer
from workbench.widgets.recipes import RecipeExplorer
from workbench.widgets.routes import RouteExplorer
from workbench.widgets.tokens import TokenExplorer
