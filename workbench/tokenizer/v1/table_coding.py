"""A table as bytes. Only tokens that no merge makes are spelled out."""

import struct
from collections.abc import Iterator, Sequence

from workbench.core.errors import InputError
from workbench.core.files import Reader
from workbench.core.progress import progress
from workbench.tokenizer.binary import MAX_ENTRIES, check_size, sized, text_of, utf8, varint
from workbench.tokenizer.table import TokenTable
from workbench.tokenizer.v1.merge_model import MergeModel
from workbench.tokenizer.v1.rangecoder import Coder, Numbers, Symbols

_SEPARATOR = b"\xff"  # never in UTF-8
_NO_ID = -1
_FLOAT32_SPARE_BITS = 29


class _Merges:
    """Codes merges one by one, and collects the tokens that they make."""

    def __init__(self, spelled: Sequence[str], prefix: str) -> None:
        self.model, self._prefix = MergeModel(), prefix
        self._numbers: dict[str, int] = {}
        self._resplits = Symbols(2), Symbols(2)
        self._last, self._last_was_resplit, self._characters = "", 0, 0
        for token in spelled:
            self._add(token)

    def _add(self, token: str) -> None:
        self._numbers[token] = len(self.model.tokens)
        self.model.add(token)

    def code(self, coder: Coder, merge: tuple[str, str] | None) -> tuple[str, str]:
        # Converted SentencePiece models list every way to split one token, one after another.
        last, tokens = self._last, self.model.tokens
        resplit = None if merge is None else int(merge[0] + merge[1] == last)
        self._last_was_resplit = self._resplits[self._last_was_resplit].code(coder, resplit)
        if self._last_was_resplit:
            cut = coder.uniform(None if merge is None else len(merge[0]), len(last) + 1)
            left, right = last[:cut], last[cut:]
        else:
            first = self.model.left(coder, None if merge is None else self._numbers[merge[0]])
            second = self.model.right(
                coder, None if merge is None else self._numbers[merge[1]], first
            )
            left, right = tokens[first], tokens[second]
        # Forty merges of a token with itself would fill any memory.
        self._characters += len(left) + len(right)
        check_size(4 * self._characters)
        self._last = left + right.removeprefix(self._prefix)
        if self._last not in self._numbers:
            self._add(self._last)
        return left, right


def spelled_tokens(table: TokenTable) -> list[str]:
    """List the tokens that no merge makes, or that are needed before one does."""
    made: set[str] = set()
    needed: dict[str, None] = {}
    for left, right in table.merges:
        for token in (left, right):
            if token not in made:
                needed[token] = None
        made.add(table.joined(left, right))
    listed = [token for _, token in table.entries if token in needed or token not in made]
    known = set(listed)
    return listed + [token for token in needed if token not in known]


def encode_table(table: TokenTable) -> tuple[bytes, bytes, bytes]:
    """Return three streams: the spelled tokens, the coded ids and scores, and the merges."""
    spelled, merges, numbers = spelled_tokens(table), Coder(), Coder()
    ids = [number for number, _ in table.entries]
    if table.merges:
        state, id_of = _Merges(spelled, table.prefix), {token: n for n, token in table.entries}
        for merge in progress(table.merges, "packing"):
            state.code(merges, merge)
        ids = [id_of.get(token, _NO_ID) for token in state.model.tokens]
    _code_ids(numbers, ids, len(ids))
    _code_scores(numbers, table.scores, len(table.scores))
    head = [varint(len(table.merges)), varint(bool(table.scores)), sized(utf8(table.prefix))]
    plain = [*head, sized(table.charsmap), *(utf8(token) + _SEPARATOR for token in spelled)]
    return b"".join(plain), numbers.finish(), merges.finish()


def decode_table(plain: bytes, coded_numbers: bytes, coded_merges: bytes) -> TokenTable:
    reader = Reader(plain)
    count, scored, prefix = reader.varint(), reader.varint(), text_of(reader.sized())
    charsmap, listed = reader.sized(), reader.take(reader.left)
    check_size(max(count, listed.count(_SEPARATOR) // 3), MAX_ENTRIES, "tokens or merges")
    tokens, merges = [text_of(token) for token in listed.split(_SEPARATOR)[:-1]], []
    if count:
        if not tokens:
            raise InputError("corrupt: it has merges but no tokens")
        state, coder = _Merges(tokens, prefix), Coder(coded_merges)
        merges = [state.code(coder, None) for _ in progress(range(count), "unpacking")]
        tokens = state.model.tokens
    coder = Coder(coded_numbers)
    ids = _code_ids(coder, None, len(tokens))
    entries = sorted(entry for entry in zip(ids, tokens, strict=True) if entry[0] != _NO_ID)
    return TokenTable(
        entries, merges, _code_scores(coder, None, len(entries) * bool(scored)), prefix, charsmap
    )


def merge_bits(table: TokenTable) -> Iterator[int]:
    state, coder, before = _Merges(spelled_tokens(table), table.prefix), Coder(), 0
    for merge in progress(table.merges, "measuring"):
        state.code(coder, merge)
        yield coder.bits - before
        before = coder.bits


def _code_ids(coder: Coder, given: Sequence[int] | None, count: int) -> list[int]:
    """Code runs of consecutive ids, each as a jump and a length. Most tokenizers are one run."""
    jumps, lengths = Numbers(), Numbers()
    ids: list[int] = []
    while (at := len(ids)) < count:
        expected, more = ids[-1] + 1 if ids else 0, 0
        while given and at + more + 1 < count and given[at + more + 1] == given[at + more] + 1:
            more += 1
        start = expected + jumps.code(coder, given[at] - expected if given else None)
        more = lengths.code(coder, more if given else None)
        if not 0 <= more < count - at:
            raise InputError("corrupt: it has more ids than tokens")
        ids += range(start, start + more + 1)
    return ids


def _code_scores(coder: Coder, given: Sequence[float] | None, count: int) -> list[float]:
    """Code scores by bit pattern. They fall slowly, and most are within a bit of a float32."""
    steps, remainders, coarse, scores = Numbers(256), Numbers(), 0, []
    for at in range(count):
        step = remainder = None
        if given:
            bits = int.from_bytes(struct.pack(">d", given[at]))
            nearest = (bits + (1 << _FLOAT32_SPARE_BITS - 1)) >> _FLOAT32_SPARE_BITS
            step, remainder = nearest - coarse, bits - (nearest << _FLOAT32_SPARE_BITS)
        coarse += steps.code(coder, step)
        bits = (coarse << _FLOAT32_SPARE_BITS) + remainders.code(coder, remainder)
        scores.append(struct.unpack(">d", (bits % (1 << 64)).to_bytes(8))[0])
    return scores
