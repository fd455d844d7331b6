"""The public surface: each name, and each command, with the parameters that it takes.

At a release, `python tests/surface.py` stores it for test_public_surface.py.
"""

import argparse
import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path

from workbench import cli

STORED = Path(__file__).parent / "fixtures" / "public-surface.json"
MODULES = [
    *("convert", "ggufio", "link", "link.chirp28", "models", "plots", "reports", "step35"),
    *("tokenizer", "tokenizer.levels", "weights", "weights.genesis", "weights.wbk", "widgets"),
]
PROTOCOLS = {"__call__", "__contains__", "__getitem__", "__iter__", "__len__", "_repr_html_"}


def parameters(function):
    """Each as "KIND name" or "KIND name=default"; nothing for what is not a function of ours."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        f"{p.kind.name.lower()} {p.name.lstrip('_')}"  # a private one may become public
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in found
        if p.name != "self"
    ]


def members(kind):
    """What a class offers, less what it inherits from other libraries."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("workbench")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def names():
    found = {"results.load": import_module("workbench.results").load}
    for path in ["", *MODULES]:
        module = import_module(f"workbench.{path}".rstrip("."))
        found |= {f"{path}.{name}".lstrip("."): getattr(module, name) for name in module.__all__}
    for name, value in list(found.items()):
        if inspect.isclass(value):
            found |= {f"{name}.{member}": getattr(value, member, None) for member in members(value)}
    return {name: parameters(value) for name, value in found.items()}


def commands(parser):
    found = {parser.prog: []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= commands(command)
            continue
        takes = f"[{action.nargs}]" + ("" if action.required else f"={action.default!r}")
        flags = [f"keyword_only {flag}{takes}" for flag in action.option_strings]
        found[parser.prog] += flags or [f"positional_only {action.metavar}{takes}"]
        label = "/".join(action.option_strings) or action.metavar
        found |= {f"{parser.prog} {label} {choice}": [] for choice in action.choices or ()}
    return found


def surface():
    return names() | commands(cli._parser())


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(takes)}" for name, takes in surface().items())
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
