"""Ways to print a table, so that a file can be stored as copies from a printing.

What `render` gives is part of capsule version 1. `find_renderings` may improve freely: whatever it
misses is stored as plain bytes.
"""

import base64
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from json.encoder import encode_basestring, encode_basestring_ascii

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import Reader
from workbench.tokenizer.binary import check_size, sized, utf8
from workbench.tokenizer.source import TokenTable

IDS, SORTED_IDS, TOKENS, MERGES, SCORES, PIECES, CHARSMAP, CHARSMAP_BASE64 = range(8)
_ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda token: encode_basestring(token)[1:-1],
    lambda token: encode_basestring_ascii(token)[1:-1],
    str,
)
_PROBES, _SAMPLES, _LONGEST_GAP = 5, 40, 80

Pair = tuple[str, str]


@dataclass(frozen=True)
class Rendering:
    """A list's rows, with `inside` between a row's two fields and `between` after it."""

    view: int
    escape: int = 0
    inside: bytes = b""
    between: bytes = b""

    def to_bytes(self) -> bytes:
        return bytes([self.view, self.escape]) + sized(self.inside) + sized(self.between)

    @classmethod
    def read(cls, reader: Reader) -> "Rendering":
        found = cls(reader.integer(1), reader.integer(1), reader.sized(), reader.sized())
        if found.view > CHARSMAP_BASE64 or found.escape >= len(_ESCAPES):
            raise InputError("corrupt: it prints its table in an unknown way")
        return found

    def render(self, table: TokenTable) -> bytes:
        if self.view == PIECES:
            return b"".join(_pieces(table))
        if self.view in (CHARSMAP, CHARSMAP_BASE64):
            return table.charsmap if self.view == CHARSMAP else base64.b64encode(table.charsmap)
        rows = _rows(table, self.view)
        check_size(len(rows) * len(self.inside + self.between))
        return self.printed(rows)

    def printed(self, rows: Iterable[Pair]) -> bytes:
        escape = _ESCAPES[self.escape]
        return self.between.join(
            [utf8(escape(first)) + self.inside + utf8(escape(second)) for first, second in rows]
        )


def _rows(table: TokenTable, view: int) -> list[Pair]:
    if view == MERGES:
        return table.merges
    if view == SCORES:
        return [(e[1], repr(score)) for e, score in zip(table.entries, table.scores, strict=False)]
    rows = [(token, "" if view == TOKENS else str(number)) for number, token in table.entries]
    return sorted(rows) if view == SORTED_IDS else rows


def _pieces(table: TokenTable) -> Iterator[bytes]:
    """Print the table as SentencePiece's protobuf: each piece's text and float32 score.

    A BPE model's scores are not in tokenizer.json; they count down from its first merge's token.
    """
    scores = table.scores
    if not scores:
        first = table.joined(*table.merges[0]) if table.merges else None
        start = next((number for number, token in table.entries if token == first), 0)
        scores = [-float(number - start) for number, _ in table.entries]
    with np.errstate(all="ignore"):
        narrow = np.array(scores).astype("<f4").tobytes()
    for (_, token), (score,) in zip(table.entries, struct.iter_unpack("4s", narrow), strict=True):
        piece = b"\n" + sized(utf8(token)) + b"\x15" + score
        yield b"\n" + sized(piece)


def find_renderings(table: TokenTable, contents: dict[str, bytes]) -> list[Rendering]:
    """Find the renderings that these files seem to hold."""
    found = [Rendering(CHARSMAP), Rendering(CHARSMAP_BASE64)] if table.charsmap else []
    if any(name.endswith(".model") for name in contents):
        found.append(Rendering(PIECES))
    for view in (IDS, SORTED_IDS, TOKENS, MERGES, SCORES):
        rows = _rows(table, view)
        for data in contents.values():
            if len(data) > len(rows) > 3 and (rendering := _best_fit(view, rows, data)):
                found.append(rendering)
    return list(dict.fromkeys(found))


def _best_fit(view: int, rows: list[Pair], data: bytes) -> Rendering | None:
    """Find a few rows in the file, and read off what stands between their fields."""
    gap = b"(.{%d,%d}?)" % (view != TOKENS, _LONGEST_GAP * (view != TOKENS))
    guesses = set()
    for probe in range(1, _PROBES + 1):
        start = (len(rows) - 3) * probe // (_PROBES + 1)
        # A long first field is rare in the file, which makes the search quick.
        start = max(range(start, min(start + 50, len(rows) - 2)), key=lambda at: len(rows[at][0]))
        for fields in {_fields(rows[start : start + 3], escape) for escape in _ESCAPES}:
            a, b, c, d, e, f = map(re.escape, fields)
            between = b"(.{1,%d}?)" % _LONGEST_GAP
            pattern = [a, gap, b, between, c, rb"(?:\1)", d, rb"(?:\2)", e, rb"(?:\1)", f]
            if match := re.search(b"".join(pattern), data, re.DOTALL):
                guesses.add((match[1], match[2]))
    # Rows with something to escape tell the escapes apart.
    odd = [
        at for at, row in enumerate(rows[:-1]) if guesses and re.search(r"[^ !#-\[\]-~]", row[0])
    ]
    quoted = [at for at in odd if '"' in rows[at][0]]
    starts = [
        *odd[:: len(odd) // _SAMPLES + 1],
        *quoted[:5],
        *range(0, len(rows), len(rows) // 9 + 1),
    ]

    def hits(rendering: Rendering) -> int:
        return sum(rendering.printed(rows[at : at + 2]) in data for at in starts)

    escapes = range(len(_ESCAPES))
    tries = [Rendering(view, escape, *guess) for guess in sorted(guesses) for escape in escapes]
    return max(tries, key=hits, default=None)


def _fields(rows: list[Pair], escape: Callable[[str], str]) -> tuple[bytes, ...]:
    return tuple(utf8(escape(field)) for row in rows for field in row)
