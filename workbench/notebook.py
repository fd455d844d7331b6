"""Helpers for notebooks that run on any model: computed prose, skipped cells, free file names."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from IPython.display import display

from workbench.core import hub
from workbench.core.display import Html, paragraph
from workbench.core.errors import InputError, check_choice
from workbench.exercises import check
from workbench.inside.passages import graph_config, open_paged
from workbench.models.layout import Layout
from workbench.models.load import ModelSource
from workbench.widgets.saving import new_path

__all__ = ["check", "has", "new_path", "say", "skipping"]

SKIPPED = "Skipped: "
_PARTS: dict[str, Callable[[Layout], object]] = {
    "attention": lambda layout: layout.attention_layers,
    "attention gates": lambda layout: layout.gated_layers,
    "cache": lambda layout: layout.cache_bytes,
    "experts": lambda layout: layout.moe_layers,
    "clamps": lambda layout: layout.clamped,
    "graph": lambda layout: layout.having("Qcur"),
}


def say(*sentences: str) -> None:
    """Display the sentences as one paragraph, with any HTML in them escaped."""
    text = " ".join(filter(None, sentences))
    display(Html(paragraph(text), text))


def has(model: ModelSource, part: str) -> bool:
    """Return whether the model has `part`; if not, say so.

    The parts are "attention", "attention gates", "cache", "experts", and Step35's "clamps". "graph"
    asks whether the Step35 graph runs it. A loaded model answers at once.
    """
    check_choice("part", part, _PARTS)
    if isinstance(model, str | os.PathLike) and (config := graph_config(model)):
        name, layout = hub.display_name(model), Layout.of(config)
    else:
        name, layout = (opened := open_paged(model)[0]).name, None
    with skipping():  # also a model that cannot be traced
        if _PARTS[part](layout or opened.layout):
            return True
        lack = {"graph": "is not on the Step35 graph", "clamps": "has no clamps of Step35's kind"}
        raise InputError(f"{name} {lack.get(part, f'has no {part}')}")
    return False


@contextmanager
def skipping() -> Iterator[None]:
    """Catch an `InputError` in the block, and display it as the reason for skipping."""
    try:
        yield
    except InputError as error:
        say(f"{SKIPPED}{error}.")
