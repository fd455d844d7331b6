"""What a view is given, as a `Model` and token ids."""

import os
from collections.abc import Iterable, Sequence

import pandas as pd
import torch
from torch import Tensor

from workbench.checkpoints.checkpoint import Checkpoint
from workbench.core.errors import InputError
from workbench.graph.config import Config
from workbench.graph.step35 import Step35
from workbench.models.graph_loading import GraphSource, load_config
from workbench.models.load import ModelSource, as_graph, load_model, load_within
from workbench.models.model import Model
from workbench.models.spelling import Speller
from workbench.models.texts import Text, Texts, as_texts
from workbench.models.windows import cut_windows, text_tokens, window_length

# Here a plain string is the text itself.
TextOrTokens = str | Text | Tensor
Runs = Sequence[tuple[str, Tensor]]  # each window, with its text's name


_SOURCES = (str, os.PathLike, Checkpoint, Model, torch.nn.Module)


def graph_config(source: GraphSource) -> Config | None:
    """Return the graph's config for a checkpoint, or None if the graph does not run it."""
    try:
        return load_config(source)
    except InputError:
        return None


def open_model(source: ModelSource) -> Model:
    """Load a model: on the graph if that runs it, since it has the most trace points.

    A graph may lack a tokenizer, and then takes only token ids.
    """
    if not isinstance(source, Step35 | Model | torch.nn.Module):
        if not graph_config(source):
            return load_model(source)
        source = as_graph(source)
    if isinstance(source, Step35) and not source.origin.has_tokenizer:
        return Model(source, None, source.origin.name)
    return load_model(source)


def open_paged(*sources: ModelSource) -> list[Model]:
    """Open models to run side by side. Together they keep no more weights than one of them has."""
    for each in (each for each in sources if not isinstance(each, _SOURCES)):
        raise InputError(
            f"need a model or its name, such as study.apply(recipe) or the .model of a what-if; "
            f"got a {type(each).__name__}"
        )
    given = [open_model(each) if isinstance(each, Step35) else each for each in sources]
    return load_within(given, None, torch.device("cpu"), share=1 / len(sources))


def _tokenizer(model: Model) -> object:
    if model.tokenizer is None:
        raise InputError(f"{model.name}: has no tokenizer; give it token ids")
    return model.tokenizer


def token_ids(model: Model, passage: str | Text) -> Tensor:
    _tokenizer(model)
    text = Text("", passage) if isinstance(passage, str) else passage
    return torch.cat([model.start_tokens, text_tokens(model, text)])


def _is_of_numbers(given: object) -> bool:
    return isinstance(given, Iterable) and not any(isinstance(n, str | dict) for n in given)


def encode(model: Model, passage: TextOrTokens, least: int = 1) -> tuple[Tensor, Speller]:
    """Return a passage as [time] token ids, and the speller of its tokens."""
    if isinstance(passage, str | Text):
        ids, speller = token_ids(model, passage), Speller(model.tokenizer)
    elif not isinstance(passage, Tensor) and not _is_of_numbers(passage):
        raise InputError(f"need one passage, as a string or as token ids; got {passage!r:.60}")
    else:
        ids, speller = torch.atleast_1d(torch.as_tensor(passage).squeeze(0)).cpu(), Speller()
    if ids.ndim != 1 or not least <= len(ids) <= (model.context or len(ids)):
        got = f"{len(ids):,}" if ids.ndim == 1 else list(ids.shape)
        most = f"to {model.context:,}" if model.context else "or more"
        raise InputError(f"need one passage of {least} {most} tokens; got {got}")
    return ids, speller


def runs_of(
    model: Model,
    text: Texts | None,
    window: int | None,
    windows: int | None,
    passage: TextOrTokens | None = None,
) -> tuple[Runs, Speller]:
    """Return evenly spaced windows of each text, or else all of one `passage`."""
    if isinstance(text, str) and " " in text and not os.path.lexists(text):
        raise InputError(
            f"{text!r:.60}: no such file; if it is the text itself, give it as passage="
        )
    if passage is None:
        spell, length = Speller(_tokenizer(model)), window_length(model, window)
        texts = as_texts(text, "evaluation")
        cuts = ((each.name, cut_windows(model, each, length, windows)) for each in texts)
        return [(name, part.tokens) for name, parts in cuts for part in parts], spell
    if text is not None:
        raise InputError("give one of text and passage, not both")
    if window is not None:
        raise InputError("a passage is read whole, so it takes no window")
    ids, spell = encode(model, passage)
    return [(passage.name if isinstance(passage, Text) else "passage", ids)], spell


def token_rows(runs: Runs, spell: Speller) -> pd.DataFrame:
    """Return a row for each token: its text, its position in its window, and its spelling."""
    frames = (
        {"text": name, "position": range(len(ids)), "token": spell(ids)} for name, ids in runs
    )
    return pd.concat(map(pd.DataFrame, frames), ignore_index=True)
