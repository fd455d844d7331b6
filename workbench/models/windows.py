"""A text, or chats as a model's template writes them, cut into the token windows that it reads."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.core.errors import InputError, check_count, listed, naming, warn
from workbench.models.messages import MARK, Chat, apply_template, from_json
from workbench.models.model import Model
from workbench.models.texts import DEFAULT_WINDOW, DefaultText, Text

T = TypeVar("T")
# In characters. A tokenizer takes some 170 bytes for each that it is given at once.
_PIECE, _MARGIN = 16_384, 256
_LONG_TEXT = 4_000_000
_WORD_END = re.compile(r"\w(?=\W)")
_MOST_CHECKED = 10_000  # conversations
_OTHER_CALL = {"type": "function", "function": {"name": MARK, "arguments": {}}}


@dataclass(frozen=True)
class TokenWindow:
    """A window. `tokens[first_scored:]` are scored, or `only` some; the rest are context."""

    tokens: Tensor
    first_scored: int
    only: Tensor | None = None

    @property
    def targets(self) -> Tensor:
        return self.tokens[self.first_scored :][slice(None) if self.only is None else self.only]

    def predictions(self, logits: Tensor) -> Tensor:
        """Return the rows of the window's logits that predict the `targets`."""
        return logits[self.first_scored - 1 : -1][slice(None) if self.only is None else self.only]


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
    """Cut a text into windows of `length` tokens, starting with BOS if the model wants one.

    They are evenly spaced by tokens. In a long text each starts an equal share of the characters
    or conversations instead, so that the rest need not be tokenized.
    """
    start_tokens = model.start_tokens
    length -= len(start_tokens)
    if count is not None:
        check_count("windows", count)
    if stride is not None:
        check_count("stride", stride)
        if stride > length:
            raise InputError(f"a stride of {stride} would skip text between windows of {length}")
    if text.answers_only:
        windows = _answer_windows(model, text, length, count, stride)
        warn_if_unwritten(model, text)
        return windows
    warn_if_unwritten(model, text)
    if count and len(text.content) > _LONG_TEXT:
        samples = [text_tokens(model, text, length, part, count) for part in range(count)]
        if min(map(len, samples)) == length:
            return [TokenWindow(torch.cat([start_tokens, tokens]), 1) for tokens in samples]
    if len(tokens := text_tokens(model, text)) < length:
        raise InputError(
            f"{text.name}: too short: {len(tokens)} tokens, and one window takes {length}; "
            "give a longer text or a smaller window"
        )
    spans = window_spans(len(tokens), length, count, stride, bos=len(start_tokens) > 0)
    return [_window(start_tokens, tokens, *span) for span in spans]


def window_spans(
    tokens: int, length: int, count: int | None, stride: int | None = None, *, bos: bool = False
) -> list[tuple[int, int, int]]:
    """Return (start, first scored token, stop) of each window.

    With a `count`, that many whole windows, evenly spaced. Without, the whole text, down to a
    last short window. A token that an earlier window scored is only context, and so is a window's
    first token unless a `bos` token will come before it.

    >>> window_spans(10, 4, None)
    [(0, 1, 4), (4, 5, 8), (8, 9, 10)]
    >>> window_spans(8, 4, None, stride=2)
    [(0, 1, 4), (2, 4, 6), (4, 6, 8)]
    >>> window_spans(20, 4, 2)
    [(0, 1, 4), (16, 17, 20)]
    """
    step = stride or length
    if count is None:
        starts = list(range(0, tokens - length + step, step))
    else:
        starts = evenly_spaced(range(0, tokens - length + 1, step), count)
    spans, scored_to = [], 0
    for start in starts:
        first, scored_to = max(start if bos else start + 1, scored_to), min(start + length, tokens)
        if first < scored_to:
            spans.append((start, first, scored_to))
    return spans


def evenly_spaced(items: Sequence[T], count: int) -> list[T]:
    """Pick at most `count` evenly spaced items, from the first to the last."""
    count = min(count, len(items))
    return [items[i * (len(items) - 1) // max(count - 1, 1)] for i in range(count)]


def _window(
    bos: Tensor, tokens: Tensor, start: int, first: int, stop: int, only: Tensor | None = None
) -> TokenWindow:
    return TokenWindow(torch.cat([bos, tokens[start:stop]]), first - start + len(bos), only)


def text_tokens(
    model: Model, text: Text, most: int | None = None, part: int = 0, parts: int = 1
) -> Tensor:
    """Tokenize a text, or the first `most` tokens of one of its equal `parts`, without a BOS."""
    size = len(text.conversations or text.content)
    start, stop = part * size // parts, (part + 1) * size // parts
    chats = _chats(model, text, start, stop)
    found, count = [torch.zeros(0, dtype=torch.long)], 0
    for piece in chats if text.conversations else _pieces(model, text.content, start, stop):
        found.append(piece)
        if most is not None and (count := count + len(piece)) > most:
            break
    tokens, bos = torch.cat(found), model.start_tokens
    # A template writes the BOS that each window gets anyway.
    has_bos = bool(text.conversations) and torch.equal(tokens[: len(bos)], bos)
    return tokens[len(bos) * has_bos :][:most]


def _chats(model: Model, text: Text, start: int, stop: int) -> Iterator[Tensor]:
    for number in range(start, stop):
        rendered = render(model, text, number)
        yield from _pieces(model, rendered, 0, len(rendered))


def _answer_windows(
    model: Model, text: Text, length: int, count: int | None, stride: int | None
) -> list[TokenWindow]:
    """Cut `count` conversations into windows, each apart, so an answer follows its question."""
    if not (numbers := [n for n, chat in enumerate(text.conversations) if _answers(chat)]):
        raise InputError(
            f'{text.name}: has no answers: no message with the role "assistant" has words'
        )
    bos, windows = model.start_tokens, []
    for number in evenly_spaced(numbers, count or len(numbers)):
        tokens, in_answer = answer_tokens(model, text, number)
        if torch.equal(tokens[: len(bos)], bos):
            tokens, in_answer = tokens[len(bos) :], in_answer[len(bos) :]
        spans = window_spans(max(len(tokens), length), length, None, stride, bos=len(bos) > 0)
        windows += [
            _window(bos, tokens, start, first, stop, in_answer[first:stop])
            for start, first, stop in spans
            if in_answer[first:stop].any()
        ]
    if not windows:
        raise InputError(
            f"{text.name}: the chat template of {model.name} writes none of its answers"
        )
    return windows


def _pieces(model: Model, content: str, start: int, stop: int) -> Iterator[Tensor]:
    """Yield, in pieces, the tokens of `content` from about `start` to about `stop`.

    Each piece is tokenized after a margin of what precedes it, whose tokens are then dropped.
    Alone, it would get what a tokenizer adds to the start of a text, such as a space.
    """
    cut, stop = _next_cut(model, content, start), _next_cut(model, content, stop)
    while cut < stop:
        margin, end = max(cut - _MARGIN, 0), min(_next_cut(model, content, cut + _PIECE), stop)
        dropped = len(model.tokenize(content[margin:cut]))
        yield model.tokenize(content[margin:end])[dropped:]
        cut = end


def _next_cut(model: Model, content: str, at: int) -> int:
    """Find a token's end soon after `at`, where what follows changes no token before it."""
    if not 0 < at < len(content):
        return min(at, len(content))
    near = range(at, min(at + _PIECE // 8, len(content)))
    word_ends = [word.end() for word in _WORD_END.finditer(content, near.start, near.stop)]
    for cut in (*word_ends, *near):
        margin = max(cut - _MARGIN, 0)
        before = model.tokenize(content[margin:cut])
        if torch.equal(model.tokenize(content[margin : cut + _MARGIN])[: len(before)], before):
            return cut
    return len(content)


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
        start = len(commonprefix([before, rendered]))  # noqa: RUF071
        stop = len(rendered) - len(commonprefix([after[::-1], rendered[start:][::-1]]))  # noqa: RUF071
        if mark and (end := ending.match(rendered, stop)):
            # Some tokenizers give a token of spaces no width, at the place where it ends.
            in_answer |= (stops > start) & (starts.minimum(stops - 1) < end.end())
    return model.tokenize(rendered), in_answer
