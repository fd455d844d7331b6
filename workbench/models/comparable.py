"""Whether two models' predictions can be compared, and how their tokenizers differ if so."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress

import torch

from workbench.core.errors import InputError, warn
from workbench.models.model import Model
from workbench.models.texts import Text
from workbench.models.windows import render

_PROBE_CHARACTERS, _PROBE_CHATS = 100_000, 100


def check_comparable(model: Model, reference: Model, texts: Sequence[Text]) -> tuple[str, ...]:
    """Refuse models that cut ordinary words differently. Warn of, and return, what else differs."""
    differences = tuple(dict.fromkeys(_differences(model, reference, texts)))
    if differences:
        warn(
            f"{model.name} differs from {reference.name} in {'; in '.join(differences)}. "
            "Both are given the same tokens, so the scores show only their weights"
        )
    return differences


def reader(model: Model, reference: Model | None, text: Text) -> Model:
    """Choose the model that tokenizes for both: the reference, so that its score is stable."""
    if reference is None or (text.conversations and not reference.tokenizer.chat_template):
        return model
    return reference


def _differences(model: Model, reference: Model, texts: Sequence[Text]) -> Iterator[str]:
    def alike(words: str) -> bool:
        ours, theirs = (m.tokenizer(words, add_special_tokens=False, verbose=False) for m in both)
        return bool(ours["input_ids"] == theirs["input_ids"])

    both = model, reference
    refusal = InputError(
        f"{model.name} and {reference.name} have different tokenizers, so their predictions "
        "cannot be compared"
    )
    ours, theirs = (each.tokenizer.get_added_vocab() for each in both)
    if any(theirs.get(token, number) != number for token, number in ours.items()):
        raise refusal
    added = sorted({*ours, *theirs}, key=len, reverse=True)
    special = re.compile("|".join(map(re.escape, added)) or "(?!)")
    for text in texts:
        chats, others = _chats(reference, text), _chats(model, text)
        if not alike(probe := (chats or text.content)[:_PROBE_CHARACTERS]):
            plain = special.sub("", probe).lstrip()
            if not alike(unicodedata.normalize("NFC", plain)):
                raise refusal
            yield "special tokens, or the spaces beside them" if alike(plain) else "Unicode's NFC"
        if chats != others:
            yield "the chat template"
    if not torch.equal(model.start_tokens, reference.start_tokens):
        ours, theirs = (each.tokenizer.decode(each.start_tokens) or "none" for each in both)
        yield f"the start token: {ours} against {theirs}"
    if model.vocabulary != reference.vocabulary:
        yield (
            f"the size of the vocabulary: {model.vocabulary:,} against {reference.vocabulary:,}, "
            "of which KL takes the ids that both have"
        )


def _chats(model: Model, text: Text) -> str:
    """Render the first conversations with the model's template; "" if it cannot."""
    numbers = range(min(len(text.conversations), _PROBE_CHATS))
    with suppress(InputError):
        return "".join(render(model, text, number) for number in numbers)
    return ""
