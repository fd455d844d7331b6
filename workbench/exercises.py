"""The check that follows an exercise in code."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core import display

Case = tuple[Sequence[Any], Any, str]  # arguments, the right result, and a hint


@dataclass(frozen=True, repr=False)
class Check(display.Result):
    """Whether a function `passed`, and the `message` that says so."""

    passed: bool
    message: str

    def _parts(self) -> list[display.Part]:
        return [self.message]


def check(function: Callable[..., Any], *cases: Case) -> Check:
    """Try a function on cases of (arguments, right result, hint), and report the first failure.

    Numbers may differ by a thousandth. Nothing is raised, so that Run All goes on.

    >>> check(lambda x: 2 * x, ((2,), 4, ""), ((3,), 9, "Multiply x by itself."))
    Not yet: <lambda>(3) gives 6, and should give 9. Multiply x by itself.
    """
    for arguments, wanted, hint in cases:
        call = f"{function.__name__}({', '.join(map(_shown, arguments))})"
        try:
            found = function(*copy.deepcopy(arguments))  # cases may share their arguments
        except Exception as error:
            return Check(False, f"Not yet: {call} raises {type(error).__name__}: {error}. {hint}")
        if found is None and wanted is not None:
            return Check(False, f"Not yet: {function.__name__} returns nothing. Write its body.")
        if not _matches(found, wanted):
            outcome = f"gives {_shown(found)}, and should give {_shown(wanted)}"
            return Check(False, f"Not yet: {call} {outcome}. {hint}")
    return Check(True, f"Right: {function.__name__} passes all {len(cases)} cases.")


def _plain(value: Any) -> Any:
    """Turn arrays, tensors and tuples into lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


def _matches(found: Any, wanted: Any) -> bool:
    found, wanted = _plain(found), _plain(wanted)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_matches, found, wanted))
    if isinstance(found, int | float) and isinstance(wanted, int | float):
        is_whole = isinstance(found, int) and isinstance(wanted, int)
        return found == wanted or (not is_whole and bool(np.isclose(found, wanted, 1e-3, 1e-6)))
    return isinstance(found, type(wanted) | bytearray) and bool(found == wanted)


def _shown(value: Any) -> str:
    if isinstance(value := _plain(value), list):
        return f"[{', '.join(map(_shown, value))}]"
    return display.number(value + 0.0) if isinstance(value, float) else repr(value)
