"""A passage as token ids, and token ids as text."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import InputError
from workbench.graph.step35 import Step35
from workbench.models.load import on_graph
from workbench.models.texts import Text
from workbench.models.windows import text_tokens

# Here a plain string is the text itself.
Passage = str | Text | Tensor


@dataclass(frozen=True)
class Speller:
    """Token ids as text, or as their numbers if they were not given as text."""

    tokenizer: Any = None

    def __call__(self, ids: Tensor) -> list[str]:
        if self.tokenizer is None:
            return [f"<{token}>" for token in ids.tolist()]
        return list(self.tokenizer.decode(ids[:, None].tolist()))


def encode(graph: Step35, passage: Passage, least: int = 1) -> tuple[Tensor, Speller]:
    """A passage as [1, time] token ids."""
    if isinstance(passage, str | Text):
        model, text = on_graph(graph), Text("", passage) if isinstance(passage, str) else passage
        ids = torch.cat([model.start_tokens, text_tokens(model, text)])
        speller = Speller(model.tokenizer)
    else:
        ids, speller = torch.atleast_1d(torch.as_tensor(passage).squeeze(0)).cpu(), Speller()
    if ids.ndim != 1 or not least <= len(ids) <= graph.config.context:
        raise InputError(
            f"need one passage of {least} to {graph.config.context:,} tokens; got {list(ids.shape)}"
        )
    return ids[None], speller
