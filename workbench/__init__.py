"""Measure how small a language model can get, what that costs and what changes inside it.

The work is done by the subpackages, each loaded on first use.
"""

import importlib
from types import ModuleType

from workbench.core.errors import InputError, OfflineError, WorkbenchError, WorkbenchWarning

__all__ = ["InputError", "OfflineError", "WorkbenchError", "WorkbenchWarning"]
__version__ = "0.1.0"
_PARTS = (
    "convert",
    "ggufio",
    "link",
    "models",
    "plots",
    "reports",
    "results",
    "step35",
    "tokenizer",
    "weights",
    "widgets",
)


def __getattr__(name: str) -> ModuleType:
    if name in _PARTS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
