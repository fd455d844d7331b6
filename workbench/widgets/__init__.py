"""Interactive explorers. They only wire computations to plots."""

from workbench.widgets.matrix import MatrixExplorer

__all__ = ["MatrixExplorer"]
