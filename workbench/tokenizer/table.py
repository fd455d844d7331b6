"""The long lists that make up nearly all of a tokenizer's files.

A delta capsule is read against its base's table, so what this makes of given files must not change.
"""

import base64
import re
from dataclasses import dataclass, field
from typing import Any

from workbench.core.errors import InputError, naming
from workbench.tokenizer.binary import MAX_ENTRIES, check_size
from workbench.tokenizer.source import Files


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
