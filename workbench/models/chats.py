"""Conversations as a model's chat template writes them, and where the answers are in that."""

import json
import re

import torch
from torch import Tensor

from workbench.core.errors import InputError, first_line
from workbench.models.model import Model
from workbench.models.texts import Text

_MARK = "\ue000\ue001"  # private-use characters, which no template writes


def render(model: Model, text: Text, number: int, marked: int | None = None) -> str:
    """One conversation, with a mark in place of the words of its `marked` message."""
    if not model.tokenizer.chat_template:
        raise InputError(
            f"{text.name}: holds chat messages, but {model.name} has no chat template; "
            "give plain text, or the model's instruction-tuned version"
        )
    try:
        messages = json.loads(text.conversations[number])
        if marked is not None:
            in_parts = isinstance(messages[marked]["content"], list)
            messages[marked]["content"] = [{"type": "text", "text": _MARK}] if in_parts else _MARK
        return str(model.tokenizer.apply_chat_template(messages, tokenize=False))
    except Exception as error:  # a template may raise anything
        raise InputError(
            f"{text.name}: the chat template of {model.name} refuses conversation "
            f"{number + 1:,}: {first_line(error)}"
        ) from error


def answered(text: Text) -> list[int]:
    """The conversations in which the assistant says something."""
    if numbers := [n for n, chat in enumerate(text.conversations) if _answers(chat)]:
        return numbers
    raise InputError(f'{text.name}: has no answers: no message with the role "assistant" has words')


def _answers(chat: str) -> list[int]:
    messages = enumerate(json.loads(chat))
    return [n for n, message in messages if message["role"] == "assistant" and message["content"]]


def answer_tokens(model: Model, text: Text, number: int) -> tuple[Tensor, Tensor]:
    """A conversation's tokens, and which are an answer's words or the special token that ends it.

    An answer is what changes when a mark takes its place. That needs no help from the template,
    and holds when it trims the words, or writes earlier turns unlike the last.
    """
    rendered, tokenizer = render(model, text, number), model.tokenizer
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    ending = re.compile(rf"(\s*({'|'.join(map(re.escape, special)) or '(?!)'}))?")
    found = tokenizer(
        rendered, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    starts, stops = torch.tensor(found["offset_mapping"]).reshape(-1, 2).T
    in_answer = torch.zeros(len(starts), dtype=torch.bool)
    for message in _answers(text.conversations[number]):
        before, mark, after = render(model, text, number, message).partition(_MARK)
        start = _shared(before, rendered)
        stop = len(rendered) - _shared(after[::-1], rendered[start:][::-1])
        if mark and (end := ending.match(rendered, stop)):
            # Some tokenizers give a token of spaces no width, at the place where it ends.
            in_answer |= (stops > start) & (starts.minimum(stops - 1) < end.end())
    return model.tokenize(rendered), in_answer


def _shared(first: str, second: str) -> int:
    """How many characters both start with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
