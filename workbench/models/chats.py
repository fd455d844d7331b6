"""Conversations as a model's chat template writes them, and where the answers are in that."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import InputError, listed, naming, warn
from workbench.models.corpus import DefaultText
from workbench.models.messages import MARK, Chat, apply_template, from_json
from workbench.models.model import Model
from workbench.models.texts import Text

_MOST_CHECKED = 10_000  # conversations
_OTHER_CALL = {"type": "function", "function": {"name": MARK, "arguments": {}}}


def render(model: Model, text: Text, number: int, marked: int | None = None) -> str:
    """Render one conversation, with a mark in place of the words of its `marked` message."""
    chat = from_json(text.conversations[number])
    if isinstance(text, DefaultText) and not (model.tokenizer.chat_template or text.answers_only):
        return "".join(f"{m['role'].title()}: {m['content']}\n\n" for m in chat["messages"])
    if marked is not None:
        chat["messages"][marked]["content"] = MARK
    with naming(f"{text.name}: holds chat messages for {model.name}"):
        return apply_template(model.tokenizer, chat, f"conversation {number + 1:,}")


def warn_if_unwritten(model: Model, text: Text) -> None:
    """Name what the chats hold and the template passes over, by trying the first of each kind."""
    tried, unwritten = set(), []
    for number, chat in enumerate(map(from_json, text.conversations[:_MOST_CHECKED])):
        for what, changed in _variations(chat):
            if what not in tried:
                tried.add(what)
                whole = render(model, text, number)
                with suppress(InputError):  # a template that misses a part has read it
                    unwritten += [what] * (apply_template(model.tokenizer, changed) == whole)
    if unwritten:
        warn(f"{text.name}: the chat template of {model.name} leaves out {listed(unwritten)}")


def _variations(chat: Chat) -> Iterator[tuple[str, Chat]]:
    """Yield the name of each part of a chat, and the chat with that part changed."""
    messages = chat["messages"]
    if "tools" in chat:
        yield "the list of tools", {"messages": messages}
    for n, message in enumerate(messages):
        changes: dict[str, Any] = {f"what {message['role']!r:.40} says": {"content": MARK}}
        if "tool_calls" in message:
            changes = {"the calls of tools": {"tool_calls": [_OTHER_CALL]}}
        for what, change in changes.items():
            yield what, chat | {"messages": [*messages[:n], message | change, *messages[n + 1 :]]}


def chats_with_answers(text: Text) -> list[int]:
    """Return the conversations in which the assistant says something."""
    if numbers := [n for n, chat in enumerate(text.conversations) if _answers(chat)]:
        return numbers
    raise InputError(f'{text.name}: has no answers: no message with the role "assistant" has words')


def _answers(chat: str) -> list[int]:
    messages = enumerate(from_json(chat)["messages"])
    return [n for n, message in messages if message["role"] == "assistant" and message["content"]]


def answer_tokens(model: Model, text: Text, number: int) -> tuple[Tensor, Tensor]:
    """Tokenize a conversation, and mark each answer's words and the special token after them.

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
        before, mark, after = render(model, text, number, message).partition(MARK)
        start = _shared(before, rendered)
        stop = len(rendered) - _shared(after[::-1], rendered[start:][::-1])
        if mark and (end := ending.match(rendered, stop)):
            # Some tokenizers give a token of spaces no width, at the place where it ends.
            in_answer |= (stops > start) & (starts.minimum(stops - 1) < end.end())
    return model.tokenize(rendered), in_answer


def _shared(first: str, second: str) -> int:
    """Count the characters that both start with."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
