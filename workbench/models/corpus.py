"""The texts that are read when none is given. data/texts/README.md says what they hold."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from workbench.core.errors import check_choice
from workbench.core.files import bundled
from workbench.models.messages import to_json
from workbench.models.texts import Text, Texts, given_texts

NAMES = ("prose", "code", "chat", "languages")


@dataclass(frozen=True)
class Passage:
    """A text, or a chat's `turns` from the user's on. `kind` is its genre or language."""

    kind: str
    turns: tuple[str, ...]

    @property
    def messages(self) -> list[dict[str, str]]:
        pairs = zip(cycle(("user", "assistant")), self.turns)
        return [{"role": role, "content": words} for role, words in pairs]


@dataclass(frozen=True)
class DefaultText(Text):
    """A text made of short `passages`. A model with no chat template reads its chats as words."""

    passages: tuple[Passage, ...] = field(default=(), repr=False, kw_only=True)

    @classmethod
    def of(cls, name: str, origin: str, passages: Sequence[Passage]) -> "DefaultText":
        content = "".join(f"{turn}\n\n" for passage in passages for turn in passage.turns)
        chats = [to_json({"messages": p.messages}) for p in passages if len(p.turns) > 1]
        return cls(name, content, origin, conversations=tuple(chats), passages=tuple(passages))


def default_texts(purpose: str = "evaluation") -> tuple[Text, ...]:
    """Read the model-written prose, code, chat and languages, for evaluation or calibration."""
    check_choice("purpose", purpose, ("evaluation", "calibration"))
    return tuple(_read(purpose, name) for name in NAMES)


def _read(purpose: str, name: str) -> Text:
    file = bundled("data", "texts", purpose, f"{name}.toml")
    rows = tomllib.loads(file.read_text(encoding="utf-8"))["passage"]
    passages = [Passage(row["kind"], tuple(row.get("turns") or [row["text"]])) for row in rows]
    return DefaultText.of(name, f"model-written, for {purpose}", passages)


def as_texts(texts: Texts | None, purpose: str) -> tuple[Text, ...]:
    return default_texts(purpose) if texts is None else given_texts(texts)
