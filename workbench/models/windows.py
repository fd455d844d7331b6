"""A text cut into the token windows that a model reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_count
from workbench.models.model import Model
from workbench.models.texts import Text, window_spans

DEFAULT_WINDOW = 512


@dataclass(frozen=True)
class TokenWindow:
    """`tokens[first_scored:]` are predicted; those before are context."""

    tokens: Tensor
    first_scored: int


Window = TokenWindow


def window_length(model: Model, window: int | None) -> int:
    if window is None:
        return min(DEFAULT_WINDOW, model.context or DEFAULT_WINDOW)
    check_count("window", window, 2 + len(model.start_tokens))
    if model.context and window > model.context:
        raise InputError(f"{model.name}: reads at most {model.context} tokens, not {window}")
    return window


def cut_windows(
    model: Model, text: Text, length: int, count: int | None, stride: int | None = None
) -> list[TokenWindow]:
    """Windows of `length` tokens, of which a BOS token, if the model wants one, is the first."""
    tokens, start_tokens = model.tokenize(text.content), model.start_tokens
    length -= len(start_tokens)
    if count is not None:
        check_count("windows", count)
    if stride is not None:
        check_count("stride", stride)
        if stride > length:
            raise InputError(f"a stride of {stride} would skip text between windows of {length}")
    if len(tokens) < length:
        raise InputError(
            f"{text.name}: too short: {len(tokens)} tokens, and one window takes {length}; "
            "give a longer text or a smaller window"
        )
    spans = window_spans(len(tokens), length, count, stride, bos=len(start_tokens) > 0)
    return [
        TokenWindow(
            torch.cat([start_tokens, tokens[start:stop]]), first - start + len(start_tokens)
        )
        for start, first, stop in spans
    ]
