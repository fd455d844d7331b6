"""One page about a model or its files, and the notebook that made it."""

from workbench.explain.files import FileReport
from workbench.explain.model import ModelReport
from workbench.explain.section import Section
from workbench.explain.writing import write

__all__ = ["FileReport", "ModelReport", "Section", "write"]
