"""Inner loops go through numba. They are cached on disk, and let other threads run."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    options = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
    return cast(F, numba.njit(function, cache=True, nogil=True, **options))
