"""Inner loops go through numba. They are cached on disk, and let other threads run."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    options = {"error_model": "numpy", "fastmath": {"contract", "nnan", "nsz"}}
    loop = numba.njit(function, nogil=True, **options)
    with suppress(RuntimeError):  # no folder may be written in, so each process compiles anew
        loop.enable_caching()
    return cast(F, loop)
