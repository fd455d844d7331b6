"""A recipe as JSON, version 1.

    {"format": "workbench-recipe", "version": 1, "name": "", "lines": [
      {"select": "mlp", "codec": {"Rounding": {"bits": 3, "group": 32}}},
      {"select": ["layers.0", "layers.1"], "codec": null}]}

A codec is its class's name and arguments, which may be codecs too. The name is only ever looked up
among our classes, or, with `own:` before it, among those that the caller hands over.
"""

import inspect
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, get_args

import numpy as np

from workbench.core.errors import InputError, first_line, naming, no_match
from workbench.core.files import StrPath, atomic_file, read_json_object
from workbench.weights.codecs.codec import Codec
from workbench.weights.settings import DEFAULTS, Settings

FORMAT, VERSION = "workbench-recipe", 1
_OWN, _DEEPEST = "own:", 16

Selection = str | tuple[str, ...]
Line = tuple[Selection, Codec | None]


def write(path: StrPath, name: str, lines: Sequence[Line]) -> None:
    rows = []
    with naming(path):
        for selection, codec in lines:
            met: dict[str, type] = {}
            stored = _stored(codec, met)
            if codec is not None and _stored(_built(stored, met), met) != stored:
                raise _unsaveable(type(codec), "its arguments do not make the same codec again")
            rows.append(json.dumps({"select": selection, "codec": stored}, ensure_ascii=False))
    head = json.dumps({"format": FORMAT, "version": VERSION, "name": name}, ensure_ascii=False)
    body = ",".join(f"\n  {row}" for row in rows)
    with atomic_file(path) as file:
        file.write(f'{head[:-1]}, "lines": [{body}\n]}}\n'.encode())


def read(path: StrPath, own: Iterable[type[Codec]]) -> tuple[str, list[Line]]:
    classes = _built_in()
    for kind in own:
        if not (isinstance(kind, type) and issubclass(kind, Codec)):
            raise InputError(f"codecs takes classes, as in codecs=[Mine]; got {kind!r}")
        classes[_OWN + kind.__name__] = kind
    stored = read_json_object(path)
    with naming(path):
        if stored.get("format") != FORMAT:
            raise InputError("not a recipe; make one with weights.Recipe(...).save")
        if (version := stored.get("version")) != VERSION:
            raise InputError(f"recipe version {version!s:.20} is not supported, only {VERSION}")
        name, lines = stored.get("name", ""), stored.get("lines")
        if not isinstance(name, str) or not isinstance(lines, list):
            raise InputError('its "name" must be text, and its "lines" a list')
        return name, [_line(number, line, classes) for number, line in enumerate(lines, 1)]


def _line(number: int, line: Any, classes: Mapping[str, type]) -> Line:
    with naming(f"line {number} of the recipe"):
        if not isinstance(line, dict) or line.keys() != {"select", "codec"}:
            raise InputError('must hold "select" and "codec", and nothing else')
        select, codec = line["select"], _built(line["codec"], classes)
        patterns = select if isinstance(select, list) else [select]
        if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
            raise InputError('"select" must be a pattern or a list of patterns')
        if codec is not None and not isinstance(codec, Codec):
            raise InputError('"codec" must be null, or like {"Rounding": {"bits": 4}}')
        return tuple(select) if isinstance(select, list) else select, codec


def _built_in() -> dict[str, type]:
    found: list[type] = [Codec]
    for kind in found:
        found += kind.__subclasses__()
    ours = (k for k in found if k.__module__.startswith("workbench.") and not inspect.isabstract(k))
    return {kind.__name__: kind for kind in (*ours, Settings) if kind.__name__[0] != "_"}


def _stored(value: Any, met: dict[str, type]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [_stored(item, met) for item in value]
    if not isinstance(value, Codec | Settings):
        return value
    kind, arguments = type(value), {}
    for key in inspect.signature(kind).parameters:
        if not hasattr(value, key):
            raise _unsaveable(kind, f"it keeps no attribute for its argument {key}")
        if not _is_plain(argument := getattr(value, key)):
            raise _unsaveable(kind, f"its {key} is {argument!r:.40}")
        if kind is not Settings or argument != getattr(DEFAULTS, key):
            arguments[key] = _stored(argument, met)
    name = _OWN * (_built_in().get(kind.__name__) is not kind) + kind.__name__
    met[name] = kind
    return {name: arguments}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, float | np.floating):
        return math.isfinite(value)
    return value is None or isinstance(value, str | int | np.integer | Codec | Settings)


def _unsaveable(kind: type, why: str) -> InputError:
    return InputError(
        f"cannot save {kind.__name__}: {why}. Make it a dataclass whose fields are numbers, text, "
        "codecs or lists of those"
    )


def _built(stored: Any, classes: Mapping[str, type], depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise InputError(f"its codecs are nested over {_DEEPEST} deep")
    if isinstance(stored, list):
        return tuple(_built(item, classes, depth + 1) for item in stored)
    if not isinstance(stored, dict):
        return stored
    if len(stored) != 1 or not isinstance(given := next(iter(stored.values())), dict):
        raise InputError('a codec is one name with its arguments, like {"Rounding": {"bits": 4}}')
    if (name := next(iter(stored))) not in classes:
        if name.startswith(_OWN):
            raise InputError(
                f"{(own := name.removeprefix(_OWN)):.60} is not a built-in codec, and a file "
                f"brings no code; define the class, then call Recipe.load(path, codecs=[{own:.60}])"
            )
        raise no_match(list(classes), name[:60], "among the codecs")
    arguments = {key: _built(value, classes, depth + 1) for key, value in given.items()}
    with naming(name):
        if not name.startswith(_OWN):
            _check_types(classes[name], arguments)
        try:
            return classes[name](**arguments)
        except TypeError as error:
            raise InputError(first_line(error)) from None


def _check_types(kind: type, arguments: Mapping[str, Any]) -> None:
    """Otherwise `"whiten": "no"` would count as true."""
    parameters = inspect.signature(kind).parameters
    for key, value in arguments.items():
        if key not in parameters:
            raise InputError(f"has no argument {key!r:.60}, only {', '.join(parameters) or 'none'}")
        hint = parameters[key].annotation
        wanted = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        if not all(isinstance(each, type) for each in wanted):
            continue
        if not isinstance(value, (*wanted, *[int] * (float in wanted))):
            names = " or ".join(each.__name__ for each in wanted)
            raise InputError(f"{key} must be {names}; got {value!r:.60}")
