"""Hashes of values and of code, from which the keys of a cache are made."""

import dis
import hashlib
import secrets
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (str(_PACKAGE), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_PROCESS = secrets.token_hex(8)


def digest(*values: Any) -> str:
    """Hash values by content. For a reader's own object that includes its class's code.

    The code's globals and closures are followed, so an edited helper changes the hash too. This
    package and installed libraries count by name and version; see `source_digest`.

    >>> digest(torch.ones(2)) == digest(torch.ones(2)) != digest(torch.ones(1, 2))
    True
    """
    return _hash(values, {}).hex()[:32]


def source_digest(*parts: str) -> str:
    """Hash these folders and files of the package, and the versions of torch and numpy."""
    paths = [_PACKAGE / part for part in parts]
    files = [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    return digest(torch, np, [file.read_bytes() for file in sorted(files)])


def _hash(value: Any, seen: dict[int, tuple[Any, bytes]]) -> bytes:
    if value is None or isinstance(value, str | int | float | complex):
        return hashlib.sha256(ascii(value).encode()).digest()
    if id(value) not in seen:
        seen[id(value)] = value, b"cycle"
        hasher = hashlib.sha256(b"\0")
        for part in _parts(value):
            hasher.update(part if isinstance(part, memoryview) else _hash(part, seen))
        seen[id(value)] = value, hasher.digest()
    return seen[id(value)][1]


def _parts(value: Any) -> Iterator[Any]:
    """Yield what a value is made of: other values, or views of raw bytes."""
    match value:
        case bytes():
            yield memoryview(value)
        case torch.Tensor():
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
            yield from (str(value.dtype), value.shape, flat.numpy().data)
        case list() | tuple():
            yield from value
        case set() | frozenset():
            yield from sorted(map(digest, value))
        case dict():
            yield from value.items()
        case CodeType():
            yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
        case property():
            yield value.fget
        case cached_property():
            yield value.func
        case ModuleType():
            yield _library(value.__name__) or _attributes(value)
        case type():
            yield value.__qualname__
            yield _library(value.__module__) or (value.__bases__, _attributes(value))
        case FunctionType() if library := _library(value.__globals__.get("__name__", "")):
            yield from (library, value.__qualname__)
            yield getattr(value, "__wrapped__", None) or [*_closure(value)]
        case FunctionType():
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, *_closure(value))
            yield [value.__globals__.get(name) for name in _globals(value.__code__)]
        case _ if hasattr(value, "__wrapped__"):  # a static method, or a compiled function
            yield from (type(value), value.__wrapped__)
        case _:
            yield from _state(value)


def _library(module: str) -> tuple[str, str] | None:
    """Return the name and version of a module that is not the reader's own."""
    top = module.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or ""
    if top in sys.builtin_module_names or (file.startswith(_LIBRARIES) and top != "__main__"):
        return module, str(getattr(sys.modules[top], "__version__", ""))
    return None


def _attributes(owner: Any) -> Mapping[str, Any]:
    """Return what a class or module defines, without the interpreter's bookkeeping."""
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _globals(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals(inner)


def _state(value: Any) -> list[Any]:
    """Return what `copy` would rebuild an object from. One that it cannot is only ever itself."""
    try:
        state = value.__reduce_ex__(4)
    except TypeError:
        return [type(value), _PROCESS, id(value)]
    if isinstance(state, str):
        return [type(value), state]
    return [list(part) if isinstance(part, Iterator) else part for part in state]
