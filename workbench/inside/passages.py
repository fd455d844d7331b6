"""A passage as token ids."""

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.graph.step35 import Step35
from workbench.models.load import on_graph
from workbench.models.spelling import Speller
from workbench.models.texts import Text
from workbench.models.windows import text_tokens

# Here a plain string is the text itself.
TextOrTokens = str | Text | Tensor


def token_ids(graph: Step35, passage: str | Text) -> Tensor:
    model, text = on_graph(graph), Text("", passage) if isinstance(passage, str) else passage
    return torch.cat([model.start_tokens, text_tokens(model, text)])


def encode(graph: Step35, passage: TextOrTokens, least: int = 1) -> tuple[Tensor, Speller]:
    """Return a passage as [1, time] token ids, and the speller of its tokens."""
    if isinstance(passage, str | Text):
        ids, speller = token_ids(graph, passage), Speller(graph.tokenizer)
    elif isinstance(passage, list | tuple) and any(isinstance(n, str | dict) for n in passage):
        raise InputError(f"need one passage, as a string or as token ids; got {passage!r:.60}")
    else:
        ids, speller = torch.atleast_1d(torch.as_tensor(passage).squeeze(0)).cpu(), Speller()
    if ids.ndim != 1 or not least <= len(ids) <= graph.config.context:
        got = f"{len(ids):,}" if ids.ndim == 1 else list(ids.shape)
        raise InputError(
            f"need one passage of {least} to {graph.config.context:,} tokens; got {got}"
        )
    return ids[None], speller
