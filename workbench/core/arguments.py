"""Check the arguments of a public function against its annotations."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import pandas as pd

from workbench.core.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = {int: numbers.Integral, float: numbers.Real}  # numpy's too
_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bytes": "bytes",
    "Tensor": "a torch tensor",
    "PathLike": "a path",
    "DataFrame": "a table",
    "Module": "a torch module",
    "Axes": "matplotlib axes",
    "Heads": "the result of inside.read_heads",
    "Routes": "the result of inside.read_routes",
    "Effect": "the result of inside.what_if",
    "Drift": "the result of inside.drift",
    "Activations": "the result of inside.read_activations",
    "Spectrum": "the result of weights.spectrum",
    "Calibration": "the result of weights.calibrate",
    "Matrix": "a weights.Matrix, as from weights.load_matrix",
    "Airtime": "the result of link.airtime",
    "Engine": "a Study",
    "Encoder": "an Encoder of this explorer's format",
}


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Raise `InputError` for an argument of the wrong type, and say what is needed.

    Where a table is needed, a result that has a `table` stands for it.

    >>> @checked
    ... def plot(layer: int | None): ...
    >>> plot("3")
    Traceback (most recent call last):
    workbench.core.errors.InputError: plot: layer must be a whole number; got '3'
    """
    signature, hints = inspect.signature(function), get_type_hints(function)
    title = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> R:
        given = signature.bind(*args, **options)
        for name, value in given.arguments.items():
            if (hint := hints.get(name, Any)) is pd.DataFrame:
                given.arguments[name] = value = _table_of(value)
            if not _fits(value, hint):
                plain = isinstance(value, str | numbers.Real | os.PathLike | NoneType)
                got = f"{value!r:.80}" if plain else f"a {type(value).__name__}"
                raise InputError(f"{title}: {name} must be {_described(hint)}; got {got}")
        return function(*given.args, **given.kwargs)

    return call


def _table_of(value: Any) -> Any:
    table = value if isinstance(value, pd.DataFrame | type) else getattr(value, "table", value)
    return table() if inspect.ismethod(table) else table


def _fits(value: Any, hint: Any) -> bool:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Any:
        return True
    if not isinstance(value, _NUMBERS.get(kind, kind)):
        return False
    if kind is Mapping:
        return all(_fits(each, parts[1]) for each in value.values())
    if parts and kind is not tuple and issubclass(kind, Iterable) and iter(value) is not value:
        return all(_fits(each, parts[0]) for each in value)  # an iterator would be used up
    return True


def _described(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        kinds = {get_origin(part) or part: part for part in parts if part is not NoneType}
        if os.PathLike in kinds:
            kinds.pop(str, None)
        return " or ".join(map(_described, kinds.values()))
    if kind is Mapping:
        return f"a dict (each value {_described(parts[1])})"
    if parts and kind is not tuple and issubclass(kind, Iterable):
        return f"a list (each {_described(parts[0])})"
    return _WORDS.get(kind.__name__, f"a {kind.__name__}")
