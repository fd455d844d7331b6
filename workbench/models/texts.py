"""Texts to score and calibrate on: the user's, or those that data/texts/README.md describes."""

import hashlib
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.core.errors import InputError, check_choice, naming, printable
from workbench.core.files import StrPath, as_path, bundled, strip_bom
from workbench.models.messages import to_json
from workbench.models.text_files import Records, read_path, read_rows

DEFAULT_WINDOW = 512
NAMES = ("prose", "code", "chat", "languages")


@dataclass(frozen=True)
class Text:
    """A named text. Line endings and a BOM are cleaned, so they never change a score.

    With `conversations`, each a list of messages in JSON, a model reads those through its own chat
    template, and `content` is only their words. With `answers_only`, scores count only what the
    assistant says.
    """

    name: str
    content: str = field(repr=False)
    origin: str = "given by the user"
    _: KW_ONLY
    conversations: tuple[str, ...] = field(default=(), repr=False)
    path: Path | None = field(default=None, repr=False, compare=False)
    answers_only: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.content, str):
            raise InputError(
                f"{self.name}: a Text holds one string; got {type(self.content).__name__}"
            )
        object.__setattr__(self, "content", strip_bom(self.content).replace("\r\n", "\n"))
        if self.answers_only and not self.conversations:
            raise InputError(
                f"{self.name}: is plain text, so it has no answers to score alone; "
                "give a file of chat messages"
            )

    @classmethod
    def read(
        cls, path: StrPath, column: str | Sequence[str] | None = None, *, answers_only: bool = False
    ) -> "Text":
        """Read a UTF-8 file, the rows of a JSON, CSV, Parquet or Arrow file, or a folder.

        Rows and files are joined by blank lines. The `column` is by default the only one of text,
        or one with a usual name such as "text" or "messages". Several are read one after another.
        """
        file = as_path(path).absolute()
        records = read_path(as_path(path), [column] if isinstance(column, str) else column or ())
        name = printable(file.name if file.name != ".." else file.resolve().name)
        origin = "folder" if file.is_dir() else "file"
        return cls._of(records, name, origin, path=file, answers_only=answers_only)

    @classmethod
    def _of(cls, records: Records, name: str, origin: str, **options: Any) -> "Text":
        origin += f", column {printable(' + '.join(records.columns))}" * bool(records.columns)
        origin += ", as chats" * bool(records.chats)
        content = "\n\n".join(records.passages)
        return cls(name, content, origin, conversations=tuple(records.chats), **options)

    @property
    def sha256(self) -> str:
        return hashlib.sha256(("\n".join(self.conversations) or self.content).encode()).hexdigest()


# A plain string is a file's path; wrap literal text in `Text`.
# Anything else is the rows of a data set: chats, or objects with columns.
Texts = Text | StrPath | Iterable[Any]


def as_texts(texts: Texts | None, purpose: str) -> tuple[Text, ...]:
    if texts is None:
        return default_texts(purpose)
    if isinstance(texts, pd.DataFrame):
        texts = texts.to_dict("records")
    is_one = isinstance(texts, Text | str | Mapping) or not isinstance(texts, Iterable)
    items: list[Any] = [texts] if is_one else list(texts)  # type: ignore[arg-type]
    if not items:
        raise InputError("the list of texts is empty")
    if not any(isinstance(item, Text | str | os.PathLike) for item in items):
        with naming("text"):
            return (Text._of(read_rows(items), "rows", "given by the user"),)
    for item in items:
        if isinstance(item, str) and " " in item and not os.path.exists(as_path(item)):  # noqa: PTH110
            raise InputError(
                f"{item!r:.60}: no such file or folder; to give the words themselves, "
                "wrap them in models.Text(name, words)"
            )
    return tuple(item if isinstance(item, Text) else Text.read(item) for item in items)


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
