"""A recipe as JSON, version 2. Version 1 has no "activations" and no "cache".

    {"format": "workbench-recipe", "version": 2, "name": "", "lines": [
      {"select": "mlp", "codec": {"Rounding": {"bits": 3, "group": 32}}},
      {"select": ["layers.0", "layers.1"], "codec": null}
    ], "activations": [], "cache": [{"select": "keys", "codec": {"Fp8": {}}}]}

A codec is its class's name and arguments, which may be codecs too. The name is only ever looked up
among our classes, or, with `own:` before it, among those that the caller hands over.
"""

import json
import math
from collections.abc import Iterable, Mapping
from inspect import signature
from typing import Any

import numpy as np

from workbench.core.arguments import checked
from workbench.core.errors import InputError, first_line, naming, no_match
from workbench.core.files import StrPath, atomic_file, read_json_object
from workbench.weights.codecs.by_token import ByChannel, KeptFirst
from workbench.weights.codecs.codec import Codec
from workbench.weights.codecs.entropy_coded import EntropyCoded
from workbench.weights.codecs.fp8 import Fp8
from workbench.weights.codecs.fused import Fused
from workbench.weights.codecs.ggml import Ggml, SearchedGgml
from workbench.weights.codecs.gptq import Gptq
from workbench.weights.codecs.hadamard import Hadamard
from workbench.weights.codecs.low_rank import Corrected, LowRank
from workbench.weights.codecs.nf4 import Nf4
from workbench.weights.codecs.nvfp4 import Nvfp4
from workbench.weights.codecs.outliers import KeptOutliers
from workbench.weights.codecs.pruning import Pruned
from workbench.weights.codecs.rounding import MinMax, Rounding
from workbench.weights.codecs.scaling import Awq, Smoothed
from workbench.weights.settings import DEFAULTS, Settings

FORMAT, VERSION = "workbench-recipe", 2
CACHED = ("keys", "values")
_SECTIONS = ("lines", "activations", "cache")
_OWN, _DEEPEST = "own:", 16
_CODECS = (Fp8, Ggml, Gptq, LowRank, MinMax, Nf4, Nvfp4, Pruned, Rounding, SearchedGgml)
_WRAPPERS = (Awq, ByChannel, Corrected, Fused, Hadamard, KeptFirst, KeptOutliers, Smoothed)
_BUILT_IN: dict[str, type] = {
    kind.__name__: kind for kind in (*_CODECS, *_WRAPPERS, EntropyCoded, Settings)
}

Selection = str | tuple[str, ...]
Line = tuple[Selection, Codec | None]


def write(path: StrPath, name: str, *sections: Mapping[Any, Codec | None]) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, "name": name}, ensure_ascii=False)[:-1]
    for section, lines in zip(_SECTIONS, sections, strict=True):
        with naming(path):
            rows = ",".join(f"\n  {_row(*line)}" for line in lines.items())
        text += f', "{section}": [{rows}' + "\n" * bool(rows) + "]"
    with atomic_file(path) as file:
        file.write(f"{text}}}\n".encode())


def _row(selection: Selection, codec: Codec | None) -> str:
    met: dict[str, type] = {}
    stored = _stored(codec, met)
    if codec is not None and _stored(_built(stored, met), met) != stored:
        raise _unsaveable(type(codec), "its arguments do not make the same codec again")
    return json.dumps({"select": selection, "codec": stored}, ensure_ascii=False)


def read(path: StrPath, own: Iterable[type[Codec]]) -> dict[str, Any]:
    """Return the arguments of `Recipe`."""
    classes = dict(_BUILT_IN)
    for kind in own:
        if not (isinstance(kind, type) and issubclass(kind, Codec)):
            raise InputError(f"codecs takes classes, as in codecs=[Mine]; got {kind!r}")
        classes[_OWN + kind.__name__] = kind
    stored = read_json_object(path)
    with naming(path):
        if stored.get("format") != FORMAT:
            raise InputError("not a recipe; make one with weights.Recipe(...).save")
        if (version := stored.get("version")) not in (1, VERSION):
            raise InputError(
                f"recipe version {version!s:.20} is not supported, only 1 and {VERSION}"
            )
        if unknown := stored.keys() - {"format", "version", "name", *_SECTIONS}:
            raise InputError(f"has no place for {min(unknown)!r:.60}, only {', '.join(_SECTIONS)}")
        found: dict[str, Any] = {"name": "", "lines": None, "activations": [], "cache": []} | stored
        for section in _SECTIONS:
            if not isinstance(found["name"], str) or not isinstance(found[section], list):
                raise InputError(f'its "name" must be text, and its "{section}" a list')
            where = "the recipe" if section == "lines" else f"its {section}"
            lines = enumerate(found[section], 1)
            found[section] = [_line(f"line {n} of {where}", line, classes) for n, line in lines]
        return {key: found[key] for key in ("name", *_SECTIONS)} | {"cache": dict(found["cache"])}


def _line(where: str, line: Any, classes: Mapping[str, type]) -> Line:
    with naming(where):
        if not isinstance(line, dict) or line.keys() != {"select", "codec"}:
            raise InputError('must hold "select" and "codec", and nothing else')
        select, codec = line["select"], _built(line["codec"], classes)
        patterns = select if isinstance(select, list) else [select]
        if not patterns or not all(isinstance(pattern, str) and pattern for pattern in patterns):
            raise InputError('"select" must be a pattern or a list of patterns')
        if codec is not None and not isinstance(codec, Codec):
            raise InputError('"codec" must be null, or like {"Rounding": {"bits": 4}}')
        return tuple(select) if isinstance(select, list) else select, codec


def _stored(value: Any, met: dict[str, type]) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [_stored(item, met) for item in value]
    if not isinstance(value, Codec | Settings):
        return value
    kind, arguments = type(value), {}
    for key in signature(kind).parameters:
        if not hasattr(value, key):
            raise _unsaveable(kind, f"it keeps no attribute for its argument {key}")
        if not _is_plain(argument := getattr(value, key)):
            raise _unsaveable(kind, f"its {key} is {argument!r:.40}")
        if kind is not Settings or argument != getattr(DEFAULTS, key):
            arguments[key] = _stored(argument, met)
    name = _OWN * (_BUILT_IN.get(kind.__name__) is not kind) + kind.__name__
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
    kind, known = classes[name], signature(classes[name]).parameters
    with naming(name):
        if name in _BUILT_IN and (unknown := [key for key in arguments if key not in known]):
            only = ", ".join(known) or "none"
            raise InputError(f"has no argument {unknown[0]!r:.60}, only {only}")
        try:
            # Types are checked, or `"whiten": "no"` would count as true.
            return (checked(kind) if name in _BUILT_IN else kind)(**arguments)
        except TypeError as error:
            raise InputError(first_line(error)) from None
