"""Measure how small a language model can get, what that costs and what changes inside it.

The work is done by the subpackages, each loaded on first use.
"""

import importlib.util
from typing import Any

from workbench.core.errors import InputError, OfflineError, WorkbenchError, WorkbenchWarning

__all__ = ["InputError", "OfflineError", "Study", "WorkbenchError", "WorkbenchWarning"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name == "Study":
        return importlib.import_module(f"{__name__}.study.study").Study
    if name.isalnum() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
