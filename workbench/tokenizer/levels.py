"""The original scheme's seven levels, each with its inverse.

No output passes through all seven. The self-contained path is L1 to L4, then L6; the path by
reference is L1, then L5 to L7. From L2 on, an inverse gives the same tokenizer, not the same bytes.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any

from workbench.core.errors import InputError, naming, warn
from workbench.core.files import Reader, json_object
from workbench.core.files import inflate as inflate_within
from workbench.core.hub import is_hub_id
from workbench.link import chirp28
from workbench.tokenizer import binary
from workbench.tokenizer.binary import MAX_ENTRIES, check_size, text_of, utf8, varint
from workbench.tokenizer.source import (
    Files,
    TokenizerSource,
    main_file,
    read_files,
    read_merges,
    read_table,
)

__all__ = [
    "Level",
    "deflate",
    "depacketize",
    "expand_vocabulary",
    "files_of",
    "front_code",
    "inflate",
    "packetize",
    "pair_merges",
    "pull_settings",
    "raw_files",
    "refer",
    "resolve",
    "restore_settings",
    "spell_merges",
]

NAMES = {
    1: "raw files",
    2: "settings pulled out",
    3: "merges as id pairs",
    4: "front-coded vocabulary",
    5: "reference to a base",
    6: "zlib",
    7: "packets",
}
_MAGIC, _ABSOLUTE, _REFERENCE = b"\xc5TK", 1, 2
_TOP_KEYS = (
    "version truncation padding added_tokens normalizer pre_tokenizer post_processor decoder"
)
_MODEL_KEYS = "type dropout unk_token continuing_subword_prefix end_of_word_suffix"
_MODEL_FLAGS = "fuse_unk byte_fallback ignore_merges"
_COMPONENTS = {"tokenizer.json": "all again", "vocab.json": "vocabulary", "merges.txt": "merges"}


@dataclass(frozen=True, repr=False)
class Level:
    """The real bytes after level `number`, in named `parts`."""

    number: int
    parts: Mapping[str, bytes]

    @property
    def data(self) -> bytes:
        return b"".join(self.parts.values())

    @property
    def sizes(self) -> dict[str, int]:
        """Bytes by component. At L1, "all again" is tokenizer.json, which repeats the others."""
        sizes: dict[str, int] = {}
        for name, data in self.parts.items():
            component = _COMPONENTS.get(name, "settings") if self.number == 1 else name
            if component == "all again" and "vocab.json" not in self.parts:
                component = "all in one"
            sizes[component] = sizes.get(component, 0) + len(data)
        return sizes

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name} {size:,}" for name, size in self.sizes.items())
        return f"L{self.number}, {NAMES[self.number]}: {len(self.data):,} bytes ({sizes})"


def _expect(level: Level, *numbers: int) -> None:
    if level.number not in numbers:
        wanted = " or ".join(f"L{number}" for number in numbers)
        raise InputError(f"this step takes {wanted}, not L{level.number}")


def _json(value: object, indent: int | None = None) -> bytes:
    return utf8(json.dumps(value, ensure_ascii=False, indent=indent))


def _vocabulary(level: Level) -> dict[str, Any]:
    return json_object(text_of(level.parts["vocabulary"]), "its vocabulary")


def _unzipped(data: bytes) -> bytes:
    return inflate_within(zlib.decompressobj(), data, binary.MAX_BYTES)


def raw_files(source: TokenizerSource) -> Level:
    """L1: read the files as they are."""
    return Level(1, read_files(source))


def files_of(level: Level) -> Files:
    _expect(level, 1)
    return read_files(level.parts)


def pull_settings(level: Level) -> Level:
    """L2: keep only the settings of tokenizer.json; its lists repeat the other files."""
    files = files_of(level)
    table, name = read_table(files), main_file(files)
    with naming(files.name):
        if name is None:
            raise InputError("the original layout needs a tokenizer.json for its settings")
        whole = files.json(name)
        model = whole["model"]
        _check_fits(whole, table.entries, table.merges)
        config = files.json("tokenizer_config.json") if "tokenizer_config.json" in files else {}
    settings = {key: whole.get(key) for key in _TOP_KEYS.split()}
    settings |= {f"model_{key}": model.get(key) for key in f"{_MODEL_KEYS} {_MODEL_FLAGS}".split()}
    settings |= {"model_type": "BPE", "tokenizer_config": config}
    return _level_2(_json(settings), [token for _, token in table.entries], table.merges)


def _level_2(settings: bytes, tokens: list[str], merges: list[tuple[str, str]]) -> Level:
    vocabulary = _json({token: number for number, token in enumerate(tokens)})
    lines = utf8("".join(f"{left} {right}\n" for left, right in merges))
    return Level(2, {"settings": settings, "vocabulary": vocabulary, "merges": lines})


def _check_fits(
    whole: dict[str, Any], entries: list[tuple[int, str]], merges: list[tuple[str, str]]
) -> None:
    model, known = whole["model"], {token for _, token in entries}
    unknown = whole.keys() - {"model", *_TOP_KEYS.split()}
    unknown |= model.keys() - {"vocab", "merges", *_MODEL_KEYS.split(), *_MODEL_FLAGS.split()}
    odd = (t for merge in merges for t in merge if t not in known or {*t} & {" ", "\n", "\r"})
    if model.get("type", "BPE") != "BPE" or not isinstance(model.get("merges"), list):
        reason = f"holds only BPE, not {model.get('type', 'a model without merges')}"
    elif unknown:
        reason = f"has no place for the field {min(unknown)!r}"
    elif (gap := next((n for n, entry in enumerate(entries) if entry[0] != n), None)) is not None:
        reason = f"takes ids from positions, and these have a gap or a repeat at {gap}"
    elif len(merges) < len(model["merges"]):
        reason = "cannot hold a merge that is not a pair"
    elif (token := next(odd, None)) is not None:
        reason = f"cannot hold a merge of {token!r}, which has a space or a line break, or no id"
    else:
        return
    raise InputError(f"the original layout {reason}; the new capsule can hold it")


def warn_of_dropped_files(files: Files) -> None:
    """Warn of the files whose content L2 does not keep."""
    table, kept = read_table(files), {main_file(files), "tokenizer_config.json"}
    if "vocab.json" in files and files.json("vocab.json") == {t: n for n, t in table.entries}:
        kept.add("vocab.json")
    if read_merges(files) == table.merges:
        kept.add("merges.txt")
    if dropped := [name for name in files if name not in kept]:
        warn(f"{files.name}: the original layout leaves out what is only in {', '.join(dropped)}")


def _merge_lines(level: Level) -> list[str]:
    return text_of(level.parts["merges"]).split("\n")[:-1]


def restore_settings(level: Level) -> Level:
    """Undo L2: rebuild the four files, as the original decoder writes them."""
    _expect(level, 2)
    settings = json_object(text_of(level.parts["settings"]), "its settings")
    vocabulary = _vocabulary(level)
    model = {key: settings.get(f"model_{key}") for key in _MODEL_KEYS.split()}
    flags = {key: settings.get(f"model_{key}") for key in _MODEL_FLAGS.split()}
    model |= {key: value for key, value in flags.items() if value is not None}
    whole = {key: settings.get(key) for key in _TOP_KEYS.split()}
    whole["model"] = model | {"vocab": vocabulary, "merges": _merge_lines(level)}
    contents = {
        "tokenizer.json": _json(whole, 2),
        "tokenizer_config.json": _json(settings.get("tokenizer_config") or {}, 2),
        "vocab.json": _json(vocabulary, 2),
        "merges.txt": level.parts["merges"],
    }
    return Level(1, Files(contents))


def pair_merges(level: Level) -> Level:
    """L3: store each merge as two ids of three bytes."""
    _expect(level, 2)
    ids, lines = _vocabulary(level), _merge_lines(level)
    pairs = b"".join(ids[token].to_bytes(3) for line in lines for token in line.split(" "))
    return Level(3, {**level.parts, "merges": len(lines).to_bytes(4) + pairs})


def spell_merges(level: Level) -> Level:
    _expect(level, 3)
    tokens, reader = list(_vocabulary(level)), Reader(level.parts["merges"])
    # The original encoder counts the lines that it skips, so fewer pairs may follow.
    claimed, (count, spare) = reader.integer(4), divmod(reader.left, 6)
    if spare or count > claimed:
        raise InputError(f"corrupt: {reader.left:,} bytes are not {claimed:,} merges")
    check_size(count, MAX_ENTRIES, "merges")
    ids = [reader.integer(3) for _ in range(2 * count)]
    if max(ids, default=-1) >= len(tokens):
        raise InputError(f"a merge uses id {max(ids):,}, but there are {len(tokens):,} tokens")
    check_size(sum(len(tokens[number]) for number in ids))
    merges = [
        (tokens[left], tokens[right]) for left, right in zip(ids[::2], ids[1::2], strict=True)
    ]
    return _level_2(level.parts["settings"], tokens, merges)


def front_code(level: Level) -> Level:
    """L4: store each token as the length that it shares with the one before, and the rest."""
    _expect(level, 3)
    tokens = [utf8(token) for token in _vocabulary(level)]
    shared = (len(commonprefix(pair)) for pair in pairwise([b"", *tokens]))  # noqa: RUF071
    block = b"".join(varint(n) + binary.sized(t[n:]) for t, n in zip(tokens, shared, strict=True))
    vocabulary = len(tokens).to_bytes(4) + len(block).to_bytes(4) + block
    return Level(4, {**level.parts, "vocabulary": vocabulary})


def expand_vocabulary(level: Level) -> Level:
    _expect(level, 4)
    reader = Reader(level.parts["vocabulary"])
    count, _ = reader.integer(4), reader.integer(4)
    check_size(count, MAX_ENTRIES, "tokens")
    ids, token, total = {}, b"", 0
    for number in range(count):
        if (shared := reader.varint()) > len(token):
            raise InputError(f"corrupt: token {number:,} shares more bytes than the one before has")
        token = token[:shared] + reader.sized()
        check_size(total := total + len(token))
        ids[text_of(token)] = number
    if len(ids) < count or reader.left:
        raise InputError(f"corrupt: its vocabulary is not {count:,} different tokens")
    return Level(3, {**level.parts, "vocabulary": _json(ids)})


def refer(level: Level, hub_id: str) -> Level:
    """L5: throw the tokenizer away, and keep a name under which the hub may have it."""
    _expect(level, 1)
    if not is_hub_id(hub_id) or len(hub_id) > 200:
        raise InputError(f"the original reference holds only a hub name, not {str(hub_id)!r}")
    return Level(5, {"name": hub_id.encode()})


def resolve(level: Level, base: TokenizerSource) -> Level:
    """Undo L5: read the receiver's own copy, `base`. Nothing can check that it is the same."""
    _expect(level, 5)
    return raw_files(base)


def deflate(level: Level) -> Level:
    """L6: compress to the original capsule. A part is what its component adds to the stream."""
    _expect(level, 4, 5)
    if level.number == 5:
        head = _MAGIC + bytes([_REFERENCE]) + len(level.data).to_bytes(2)
        return Level(6, {"name": zlib.compress(head + level.data, 9)})
    settings = zlib.compress(level.parts["settings"], 9)
    head = _MAGIC + bytes([_ABSOLUTE]) + len(settings).to_bytes(4) + settings
    prefixes = accumulate([head, level.parts["vocabulary"], level.parts["merges"]])
    *shorter, stream = (zlib.compress(prefix, 9) for prefix in prefixes)
    cuts = pairwise([0, *map(len, shorter), len(stream)])
    return Level(6, {name: stream[a:b] for name, (a, b) in zip(level.parts, cuts, strict=True)})


def inflate(level: Level) -> Level:
    """Undo L6: decompress an absolute capsule to L4, or a reference to L5."""
    _expect(level, 6)
    reader = Reader(_unzipped(level.data))
    if reader.left < 4 or reader.take(3) != _MAGIC:
        raise InputError("not a capsule")
    if (mode := reader.integer(1)) == _REFERENCE:
        return Level(5, {"name": reader.take(reader.integer(2))})
    if mode != _ABSOLUTE:
        raise InputError(f"original capsule mode {mode} is not supported, only 1 and 2")
    settings = _unzipped(reader.take(reader.integer(4)))
    counts = reader.take(8)
    vocabulary = counts + reader.take(int.from_bytes(counts[4:]))
    return Level(4, {"settings": settings, "vocabulary": vocabulary, "merges": reader.rest()})


def packetize(level: Level) -> Level:
    """L7: cut into 28 packets of 255 bytes, however little there is to send."""
    _expect(level, 6)
    return Level(7, {"packets": b"".join(chirp28.split(level.data))})


def depacketize(level: Level) -> Level:
    _expect(level, 7)
    data, size = level.data, chirp28.PACKET_SIZE
    return Level(
        6, {"capsule": chirp28.join(data[at : at + size] for at in range(0, len(data), size))}
    )
