"""Helpers for notebooks that run on any model: computed prose, skipped cells, free file names."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from IPython.display import display

from workbench.core import hub
from workbench.core.display import Html, paragraph
from workbench.core.errors import InputError, check_choice
from workbench.core.files import StrPath
from workbench.core.side_files import CONFIG
from workbench.graph.config import Layer
from workbench.models.graph_loading import load_config
from workbench.widgets.saving import new_path

__all__ = ["has", "new_path", "say", "skipping"]

SKIPPED = "Skipped: "
_PARTS: dict[str, Callable[[Layer], bool]] = {
    "graph": lambda layer: True,
    "attention gates": lambda layer: layer.gated,
    "experts": lambda layer: layer.moe,
    "clamps": lambda layer: bool(layer.clamp or layer.moe * layer.expert_clamp),
}


def say(*sentences: str) -> None:
    """Display the sentences as one paragraph, with any HTML in them escaped."""
    text = " ".join(filter(None, sentences))
    display(Html(paragraph(text), text))


def has(model: StrPath, part: str) -> bool:
    """Return whether the Step35 graph runs the model and finds `part` in it; if not, show why.

    The parts are "attention gates", "experts" and "clamps"; "graph" asks for none. Reads no weight.
    """
    check_choice("part", part, _PARTS)
    hub.locate(model, [CONFIG])  # a wrong name is an error, and no reason to skip
    name = hub.display_name(model)
    try:
        layers = load_config(model).layers
    except InputError as error:
        reason = str(error).removeprefix(f"{name}: ")
        say(f"{SKIPPED}the graph that looks inside cannot run {name} ({reason}).")
        return False
    if not (found := any(map(_PARTS[part], layers))):
        say(f"{SKIPPED}{name} has no {part}.")
    return found


@contextmanager
def skipping() -> Iterator[None]:
    """Catch an `InputError` in the block, and display it as the reason for skipping."""
    try:
        yield
    except InputError as error:
        say(f"{SKIPPED}{error}.")
