"""Interactive explorers. They only wire computations to plots."""

from workbench.widgets.inside import GateExplorer, RouteExplorer
from workbench.widgets.matrix import MatrixExplorer
from workbench.widgets.packets import PacketExplorer

__all__ = ["GateExplorer", "MatrixExplorer", "PacketExplorer", "RouteExplorer"]
