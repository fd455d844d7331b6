"""A table as bytes. Only tokens that no merge makes are spelled out."""

import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import isqrt

import numpy as np

from workbench.core.errors import InputError
from workbench.core.files import Reader
from workbench.core.progress import progress
from workbench.tokenizer.binary import MAX_ENTRIES, check_size, sized, text_of, utf8, varint
from workbench.tokenizer.source import TokenTable
from workbench.tokenizer.v1.rangecoder import Coder, FenwickTree, Numbers, Symbols

# A context gives up a discount per entry, and a fixed strength, to the next shorter one. The pairs
# are for contexts of 0 to 3 characters, in 256ths of a count.
_UNIT = 256
_FIRST_CHARACTER = ((128, 256), (64, 256), (208, 1024), (208, 512))
_TOKEN = ((128, 2560), (128, 768), (208, 1024), (208, 512))
_USE, _NEW, _NEW_FALL = 1 << 16, 1 << 21, 512
_ZONES, _RECENT = 12, 8
_ESCAPE, _MOST_SCALE = -1, 1 << 24
_SEPARATOR = b"\xff"  # never in UTF-8
_NO_ID = -1
_FLOAT32_SPARE_BITS = 29


class _Chooser:
    """Picks from a growing set: among items seen in this context, seen anywhere, or unseen."""

    def __init__(self, discounts: Sequence[tuple[int, int]]) -> None:
        self._discounts = discounts
        self._contexts: tuple[defaultdict[str, dict[int, int]], ...] = tuple(
            defaultdict(dict) for _ in discounts[1:]
        )
        self._unused = FenwickTree()
        self._used: list[int] = []
        self._place: dict[int, int] = {}
        self._counts = np.zeros(8, np.int64)

    def add(self, prior: int) -> int:
        self._unused.append(prior)
        return len(self._unused.of) - 1

    def code(self, coder: Coder, item: int | None, text: str, taken: Collection[int] = ()) -> int:
        """Code the item after `text`. Those in `taken` followed it before, so are unlikely."""
        one, two, three = self._contexts
        seen = one[text[-1:]], two[text[-2:]], three[text[-3:]]
        given = None if item is None else self._place.get(item, _ESCAPE)
        place = self._code_in_context(coder, given, seen, taken) if seen[0] else _ESCAPE
        if place == _ESCAPE:
            place = self._code_used(coder, given, seen[0])
        if place == _ESCAPE:
            place = self._first_use(self._unused.code(coder, item))
        # A shorter context learns only what the longer one did not know, as in Kneser-Ney.
        for order in (3, 2, 1):
            if place in (counts := seen[order - 1]):
                counts[place] += _UNIT
                break
            counts[place] = _UNIT - self._discounts[order][0]
        else:
            self._counts[place] += _UNIT
        return self._used[place]

    def _code_in_context(
        self,
        coder: Coder,
        place: int | None,
        seen: Sequence[dict[int, int]],
        taken: Collection[int],
    ) -> int:
        weights = seen[0].copy()
        discount, strength = self._discounts[1]
        weights[_ESCAPE] = strength + discount * len(weights)
        total = sum(weights.values())
        # Each longer context adds its counts, scaled so that all before it is what it gave up.
        for order in (2, 3):
            if counts := seen[order - 1]:
                discount, strength = self._discounts[order]
                scale = min(total // (strength + discount * len(counts)) + 1, _MOST_SCALE)
                for key, count in counts.items():
                    weights[key] += count * scale
                total += sum(counts.values()) * scale
        for item in taken:
            weights[self._place[item]] = 1
        keys = list(weights)
        if place is not None:
            place = keys.index(place if place in weights else _ESCAPE)
        return keys[coder.weighted(place, list(weights.values()))]

    def _code_used(self, coder: Coder, place: int | None, excluded: dict[int, int]) -> int:
        (discount, strength), count = self._discounts[0], len(self._used)
        sizes = self._counts[: count + 1].copy()
        sizes[list(excluded)] = 0
        sizes[count] = strength + discount * count if self._unused.total else 0
        ends = sizes.cumsum()
        total = int(ends[-1])
        if place is None:
            at = int(ends.searchsorted(coder.peek(total), "right"))
        else:
            at = count if place == _ESCAPE else place
        size = int(sizes[at])
        coder.narrow(int(ends[at]) - size, size, total)
        return at if at < count else _ESCAPE

    def _first_use(self, item: int) -> int:
        self._unused.add(item, -self._unused.of[item])
        place = self._place[item] = len(self._used)
        self._used.append(item)
        if len(self._used) == len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self._counts)))
        self._counts[place] = -self._discounts[0][0]
        return place


class MergeModel:
    """Predicts each BPE merge from those before it. Tokens are numbered as they are added.

    The left token is drawn by how often it has been used. The right one is drawn in two steps, its
    first character and then the token, each by what has followed the left token's last characters.
    """

    def __init__(self, spelled: Sequence[str], prefix: str) -> None:
        self.tokens: list[str] = []
        self._numbers: dict[str, int] = {}
        self._prefix, self._resplits = prefix, (Symbols(2), Symbols(2))
        self._last, self._last_was_resplit, self._characters = "", 0, 0
        self._lefts, self._last_left = FenwickTree(), 0
        self._zones = [Symbols(_ZONES, 2048) for _ in range(_RECENT)]
        self._recent = 0
        self._initials = _Chooser(_FIRST_CHARACTER)
        self._groups: list[tuple[_Chooser, list[int]]] = []
        self._group_of: dict[str, int] = {}
        self._places: list[tuple[int, int]] = []
        self._taken: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for token in spelled:
            self._add(token)

    def code(self, coder: Coder, merge: tuple[str, str] | None) -> tuple[str, str]:
        # Converted SentencePiece models list every way to split one token, one after another.
        last, tokens = self._last, self.tokens
        resplit = None if merge is None else int(merge[0] + merge[1] == last)
        self._last_was_resplit = self._resplits[self._last_was_resplit].code(coder, resplit)
        if self._last_was_resplit:
            cut = coder.uniform(None if merge is None else len(merge[0]), len(last) + 1)
            left, right = last[:cut], last[cut:]
        else:
            first = self._left(coder, None if merge is None else self._numbers[merge[0]])
            second = self._right(coder, None if merge is None else self._numbers[merge[1]], first)
            left, right = tokens[first], tokens[second]
        # Forty merges of a token with itself would fill any memory.
        self._characters += len(left) + len(right)
        check_size(4 * self._characters)
        self._last = left + right.removeprefix(self._prefix)
        if self._last not in self._numbers:
            self._add(self._last)
        return left, right

    def _add(self, token: str) -> None:
        number, initial = len(self.tokens), token[:1]
        if initial not in self._group_of:
            self._group_of[initial] = self._initials.add(1)
            self._groups.append((_Chooser(_TOKEN), []))
        chooser, members = self._groups[self._group_of[initial]]
        # Early tokens are the frequent ones, and those take part in most merges.
        self._places.append(
            (self._group_of[initial], chooser.add((1 << 40) // (number + _NEW_FALL)))
        )
        members.append(number)
        self.tokens.append(token)
        self._numbers[token] = number
        self._lefts.append(_NEW // isqrt(number + _NEW_FALL))

    def _left(self, coder: Coder, token: int | None) -> int:
        """Code a left token, first by how far ahead it lies: trainers list ties by id."""
        lefts, total = self._lefts, self._lefts.total
        origin = lefts.before(self._last_left)
        zone = None
        if token is not None:
            ahead = (lefts.before(token) - origin) % total
            zone = min((total // (ahead + 1)).bit_length() - 1, _ZONES - 1)
        zone = self._zones[self._recent >> 4].code(coder, zone)
        self._recent += (min(zone, _RECENT - 1) * 16 - self._recent) >> 2
        near = 0 if zone == _ZONES - 1 else total >> zone + 1
        start, stop = (self._round_up(origin + ahead) for ahead in (near, total >> zone))
        if token is None:
            token, at = lefts.find((start + coder.peek(stop - start)) % total)
        else:
            at = lefts.before(token)
        coder.narrow((at - start) % total, lefts.of[token], stop - start)
        lefts.add(token, _USE)
        self._last_left = token
        return token

    def _round_up(self, point: int) -> int:
        """Return the next start of a token's slice from this point, wrapping at the end."""
        index, start = self._lefts.find(point % self._lefts.total)
        inside = point % self._lefts.total - start
        return point + (inside and self._lefts.of[index] - inside)

    def _right(self, coder: Coder, token: int | None, left: int) -> int:
        text = self.tokens[left]
        group, item = (None, None) if token is None else self._places[token]
        group = self._initials.code(coder, group, text)
        chooser, members = self._groups[group]
        taken = self._taken[left, group]
        item = chooser.code(coder, item, text, taken)
        taken.append(item)
        return members[item]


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
        model, id_of = MergeModel(spelled, table.prefix), {token: n for n, token in table.entries}
        for merge in progress(table.merges, "packing"):
            model.code(merges, merge)
        ids = [id_of.get(token, _NO_ID) for token in model.tokens]
    _code_ids(numbers, ids, len(ids))
    _code_scores(numbers, table.scores, len(table.scores))
    head = [varint(len(table.merges)), varint(bool(table.scores)), sized(utf8(table.prefix))]
    plain = [*head, sized(table.charsmap), *(utf8(token) + _SEPARATOR for token in spelled)]
    return b"".join(plain), numbers.finish(), merges.finish()


def decode_table(plain: bytes, coded_numbers: bytes, coded_merges: bytes) -> TokenTable:
    reader = Reader(plain)
    count, scored, prefix = reader.varint(), reader.varint(), text_of(reader.sized())
    charsmap, listed = reader.sized(), reader.rest()
    check_size(max(count, listed.count(_SEPARATOR) // 3), MAX_ENTRIES, "tokens or merges")
    tokens, merges = [text_of(token) for token in listed.split(_SEPARATOR)[:-1]], []
    if count:
        if not tokens:
            raise InputError("corrupt: it has merges but no tokens")
        model, coder = MergeModel(tokens, prefix), Coder(coded_merges)
        merges = [model.code(coder, None) for _ in progress(range(count), "unpacking")]
        tokens = model.tokens
    coder = Coder(coded_numbers)
    ids = _code_ids(coder, None, len(tokens))
    entries = sorted(entry for entry in zip(ids, tokens, strict=True) if entry[0] != _NO_ID)
    return TokenTable(
        entries, merges, _code_scores(coder, None, len(entries) * bool(scored)), prefix, charsmap
    )


def merge_bits(table: TokenTable) -> Iterator[int]:
    model, coder, before = MergeModel(spelled_tokens(table), table.prefix), Coder(), 0
    for merge in progress(table.merges, "measuring"):
        model.code(coder, merge)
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
