"""A tokenizer as the files that it comes in, and the table of long lists that nearly fills them.

A delta capsule is read against its base's table, so the table of given files must not change.
"""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.core.errors import InputError, first_line, naming
from workbench.core.files import StrPath, atomic_folder, decode_text, json_object, read_bytes
from workbench.core.hub import display_name, locate
from workbench.core.mapping import ReadOnly
from workbench.core.side_files import TOKENIZER_FILES, files_in, links_outside
from workbench.tokenizer.binary import MAX_BYTES, MAX_ENTRIES, check_size, sized

MAX_FILES = 1000
# A delta capsule pins the hash of all that these find in its base, so they are part of the format.
BASE_FILES = (*TOKENIZER_FILES, "chat_template.*", "tokenizer*.json")
# No part may be empty, start with a dot or hold what some system reads as a path.
_PART = r'[^.\\/:*?"<>|\x00-\x1f\x7f\ud800-\udfff][^\\/:*?"<>|\x00-\x1f\x7f\ud800-\udfff]{0,200}'


class Files(ReadOnly[str, bytes]):
    """File contents by name. No name can lead out of the folder that they are saved in."""

    def __init__(self, contents: Mapping[str, bytes], name: str = "the tokenizer") -> None:
        self._entries, self.name = dict(sorted(contents.items())), name
        self.paths: frozenset[Path] = frozenset()  # the files and folder that it was read from
        self.linked: list[str] = []  # those that a link took from outside that folder
        check_size(len(self), MAX_FILES, "files")
        check_size(self.nbytes)
        for file in self:
            if not re.fullmatch(f"({_PART}/)?{_PART}", file):
                raise InputError(f"{file!r} is not a safe file name")
        if len({file.casefold() for file in self}) < len(self):
            raise InputError("two file names differ only by case")

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.values()))

    @property
    def sha256(self) -> str:
        """The hash of every name and every byte."""
        listed = (sized(name.encode()) + sized(data) for name, data in self.items())
        return hashlib.sha256(b"".join(listed)).hexdigest()

    def text(self, name: str) -> str:
        return decode_text(self[name], name)

    def json(self, name: str) -> dict[str, Any]:
        return json_object(self.text(name), name)

    def save(self, folder: StrPath) -> None:
        """Write the files to a new or empty folder."""
        with atomic_folder(folder, needs_bytes=self.nbytes) as staging:
            for name, data in self.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(data)

    def load(self) -> Any:
        """Load its tokenizer.json as a `tokenizers.Tokenizer`."""
        import tokenizers

        if "tokenizer.json" not in self:
            raise InputError(f"{self.name}: has no tokenizer.json")
        try:
            return tokenizers.Tokenizer.from_str(self.text("tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{self.name}: cannot be loaded: {first_line(error)}") from error

    def __repr__(self) -> str:
        listed = ", ".join(f"{name} ({len(data):,})" for name, data in self.items())
        return f"{self.name}: {self.nbytes:,} bytes in {listed}"


TokenizerSource = StrPath | Mapping[str, bytes]


def read_files(source: TokenizerSource) -> Files:
    """Read a hub id's or folder's tokenizer files, or one file; vocab.json brings merges.txt."""
    return _read(source, TOKENIZER_FILES)


def read_base(source: TokenizerSource) -> Files:
    return _read(source, BASE_FILES)


def _read(source: TokenizerSource, patterns: Sequence[str]) -> Files:
    if isinstance(source, Mapping):
        return source if isinstance(source, Files) else Files(source)
    path = locate(source, patterns)
    if path.is_dir():
        folder, paths = path, files_in(path, patterns)
    else:
        folder, pair = path.parent, ("vocab.json", "merges.txt")
        paths = {folder / name for name in pair} if path.name in pair else {path}
    with naming(name := display_name(source)):
        if not paths:
            raise InputError("holds no tokenizer files")
        check_size(sum(p.stat().st_size for p in paths if p.exists()))
    contents = {p.relative_to(folder).as_posix(): read_bytes(p, MAX_BYTES) for p in paths}
    with naming(name):
        files = Files(contents, name)
    files.paths = frozenset(p.absolute() for p in (*paths, path))
    files.linked = sorted(p.name for p in paths - {path} if links_outside(p, folder))
    return files


@dataclass(frozen=True)
class TokenTable:
    """Sorted (id, token) `entries`, and `merges`, which drop `prefix` from their right token.

    `scores` go with a Unigram's entries. `charsmap` is SentencePiece's normalisation table.
    """

    entries: list[tuple[int, str]] = field(repr=False)
    merges: list[tuple[str, str]] = field(default_factory=list, repr=False)
    scores: list[float] = field(default_factory=list, repr=False)
    prefix: str = ""
    charsmap: bytes = field(default=b"", repr=False)

    def joined(self, left: str, right: str) -> str:
        return left + right.removeprefix(self.prefix)


def main_file(files: Files) -> str | None:
    """Return the name of tokenizer.json, or of a lone file that stands for it."""
    if len(files) == 1 and not (files.keys() & {"vocab.json", "vocab.txt"} or _is_protobuf(files)):
        return next(iter(files))
    return "tokenizer.json" if "tokenizer.json" in files else None


def _is_protobuf(files: Files) -> bool:
    """Return whether it has SentencePiece's own file, which is stored as plain bytes."""
    return any(name.endswith(".model") and files[name][:3:2] == b"\n\n" for name in files)


def read_table(files: Files) -> TokenTable:
    with naming(files.name):
        if name := main_file(files):
            table = _from_tokenizer_json(files, name)
        elif "vocab.json" in files:
            table = TokenTable(_entries(files.json("vocab.json"), "vocab.json"), read_merges(files))
        elif "vocab.txt" in files:
            table = TokenTable(list(enumerate(_lines(files.text("vocab.txt")))))
        elif _is_protobuf(files):
            table = TokenTable([])
        else:
            raise InputError("has no tokenizer.json, vocab.json or vocab.txt")
        check_size(max(len(table.entries), len(table.merges)), MAX_ENTRIES, "tokens or merges")
    return table


def _lines(text: str) -> list[str]:
    # Not splitlines: a token may hold any of the other characters that it breaks at.
    return re.split(r"\r?\n", text.removesuffix("\n").removesuffix("\r")) if text else []


def read_merges(files: Files) -> list[tuple[str, str]]:
    """Parse merges.txt. Only a first line of `#version` is a comment: `# #` is a merge."""
    lines = _lines(files.text("merges.txt")) if "merges.txt" in files else []
    return _pairs(lines[1:] if lines and lines[0].startswith("#version") else lines)


def _pairs(merges: list[Any]) -> list[tuple[str, str]]:
    """Keep the merges that are pairs. Any other is stored as plain bytes."""
    parts = (merge.split(" ", 1) if isinstance(merge, str) else merge for merge in merges)
    return [
        (pair[0], pair[1])
        for pair in parts
        if isinstance(pair, list) and len(pair) == 2 and type(pair[0]) is type(pair[1]) is str
    ]


def _entries(vocabulary: dict[str, Any], where: str) -> list[tuple[int, str]]:
    for token, number in vocabulary.items():
        if type(number) is not int or not 0 <= number < 1 << 32:
            raise InputError(f"{where} gives {token!r:.40} the id {number!r:.40}")
    return sorted((number, token) for token, number in vocabulary.items())


def _from_tokenizer_json(files: Files, name: str) -> TokenTable:
    model = files.json(name).get("model")
    vocabulary = model.get("vocab") if isinstance(model, dict) else None
    if not isinstance(model, dict) or not isinstance(vocabulary, dict | list):
        raise InputError(f"{name} is not a tokenizer: it has no model.vocab")
    found = re.search(rb'"precompiled_charsmap"\s*:\s*"([A-Za-z0-9+/]+)', files[name])
    charsmap = base64.b64decode(found[1][: len(found[1]) // 4 * 4]) if found else b""
    if isinstance(vocabulary, list):
        try:
            scores = [float(score) for _, score in vocabulary]
            entries = [(number, token + "") for number, (token, _) in enumerate(vocabulary)]
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{name}: a Unigram vocabulary must hold [token, score]") from None
        return TokenTable(entries, scores=scores, charsmap=charsmap)
    merges, prefix = model.get("merges"), model.get("continuing_subword_prefix")
    return TokenTable(
        _entries(vocabulary, name),
        _pairs(merges) if isinstance(merges, list) else [],
        prefix=prefix if isinstance(prefix, str) else "",
        charsmap=charsmap,
    )
