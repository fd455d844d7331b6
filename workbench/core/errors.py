"""One error family. Each message names the file or setting, and the cause."""

import difflib
import logging
import math
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from inspect import currentframe
from numbers import Integral, Real
from traceback import walk_stack

log = logging.getLogger("workbench")  # notes that the command line prints


class WorkbenchError(Exception):
    """An error that the user can fix, as opposed to a bug."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of the stack, which would bury the message.
        return [f"{type(self).__name__}: {self}"]


class InputError(WorkbenchError, ValueError):
    """A file, name or setting is wrong."""


class OfflineError(WorkbenchError):
    """A model is not on this machine and the hub cannot be reached."""


class WorkbenchWarning(UserWarning):
    """The result is valid, but probably not what was hoped for."""


def warn(message: str) -> None:
    """Warn at the line that called the package, so that a notebook shows no path within it."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe())]
    depth = max(n for n, module in enumerate(modules, 1) if module.startswith("workbench."))
    warnings.warn(message, WorkbenchWarning, stacklevel=depth + 1)


@contextmanager
def naming(source: object) -> Iterator[None]:
    """Start each `InputError` raised inside with the name of the file it is about."""
    try:
        yield
    except InputError as error:
        error.args = (f"{source}: {str(error).removeprefix(f'{source}: ')}",)
        raise


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_line(error: BaseException) -> str:
    """Return the gist of another library's error, short enough to quote."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    return f"{first} {rest[0].strip()}" if rest and first.endswith(":") else first


def listed(names: Sequence[str], most: int = 8) -> str:
    """Join the first names, and count the rest.

    >>> listed("abcd", 2)
    'a, b and 2 more'
    """
    return ", ".join(names[:most]) + f" and {len(names) - most:,} more" * (len(names) > most)


def no_match(names: Sequence[str], wanted: str, source: str) -> InputError:
    near = difflib.get_close_matches(wanted, names, n=4, cutoff=0)
    return InputError(f"{source}: nothing matches {wanted!r}; near names: {', '.join(near)}")


def check_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{what} must be one of {', '.join(map(str, choices))}; got {value!r}")


def check_positive(what: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{what} must be above 0; got {value!r}")


def check_count(what: str, value: object, least: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{what} must be a whole number of at least {least}; got {value!r}")
