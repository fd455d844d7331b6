"""Capsule format version 1. docs/tokenizers.md gives the layout.

Each file is stored as plain bytes, and copies from a source that the reader can rebuild.
"""

import zlib
from dataclasses import dataclass

from workbench.core.errors import InputError
from workbench.core.files import Reader
from workbench.tokenizer import binary
from workbench.tokenizer.binary import check_size, compress, decompress, sized, varint
from workbench.tokenizer.source import MAX_FILES, Files, TokenTable, read_table
from workbench.tokenizer.v1.renderings import Rendering, find_renderings
from workbench.tokenizer.v1.table_coding import decode_table, encode_table

MAGIC, VERSION = b"\x89WBT", 1
_WHOLE, _DELTA = 0, 1
_DIGEST_BYTES, _PIN_BYTES, _CRC_BYTES = 8, 16, 4
_MOST_RENDERINGS, _SMALL_FILE = 32, 24_000

# What deflate may quote: the byte-level alphabet and the usual names. Part of the format.
_BYTE_LEVEL = [*range(33, 127), *range(161, 173), *range(174, 324)]
_DICTIONARY = b"".join(chr(code).encode() + b"\xff" for code in _BYTE_LEVEL) + (
    b"added_tokens.json merges.txt special_tokens_map.json tokenizer.json tokenizer_config.json "
    b'vocab.json chat_template.jinja #version: 0.2\n{"version":"1.0","truncation":null,'
    b'"padding":null,"added_tokens":[{"id":0,"content":"<|endoftext|>","single_word":false,'
    b'"lstrip":false,"rstrip":false,"normalized":false,"special":true}],"normalizer":null,'
    b'"pre_tokenizer":{"type":"ByteLevel","add_prefix_space":false,"trim_offsets":true,'
    b'"use_regex":true},"post_processor":null,"decoder":null,"model":{"type":"BPE","dropout":null,'
    b'"unk_token":null,"continuing_subword_prefix":null,"end_of_word_suffix":null,"fuse_unk":false,'
    b'"byte_fallback":false,"ignore_merges":false,"vocab":{},"merges":[]},"bos_token","eos_token",'
    b'"pad_token","additional_special_tokens","added_tokens_decoder","model_max_length",'
    b'"clean_up_tokenization_spaces","tokenizer_class","chat_template"'
)
_BLOCK = 40


@dataclass(frozen=True)
class Sections:
    """A checked capsule. `pin` is the start of its base's hash, and empty if it needs no base."""

    digest: bytes
    pin: bytes
    layout: bytes
    spelled: bytes = b""
    numbers: bytes = b""
    merges: bytes = b""

    def to_bytes(self) -> bytes:
        coded = (
            [self.layout] if self.pin else [self.layout, self.spelled, self.numbers, self.merges]
        )
        head = MAGIC + bytes([VERSION, _DELTA if self.pin else _WHOLE]) + self.digest + self.pin
        body = head + b"".join(map(sized, coded))
        return body + zlib.crc32(body).to_bytes(_CRC_BYTES)

    @classmethod
    def read(cls, data: bytes) -> "Sections":
        reader = Reader(data[len(MAGIC) :])
        if (version := reader.integer(1)) != VERSION:
            raise InputError(f"capsule version {version} is not supported, only {VERSION}")
        mode, digest = reader.integer(1), reader.take(_DIGEST_BYTES)
        pin = reader.take(_PIN_BYTES * (mode == _DELTA))
        coded = [reader.sized() for _ in range(1 if pin else 4)]
        crc = reader.integer(_CRC_BYTES)
        if reader.left or mode > _DELTA or crc != zlib.crc32(data[:-_CRC_BYTES]):
            raise InputError("corrupt: its checksum does not match")
        return cls(digest, pin, *coded)


def _dictionary(base: Files | None) -> bytes:
    small = [data for data in (base or {}).values() if len(data) < _SMALL_FILE]
    return _DICTIONARY + b"".join(small)[-_SMALL_FILE:]


def _source(table: TokenTable, renderings: list[Rendering], base: Files | None) -> bytes:
    parts = list((base or {}).values())
    for rendering in renderings:
        parts.append(rendering.render(table))
        check_size(sum(map(len, parts)), 3 * binary.MAX_BYTES)
    return b"".join(parts)


def write(files: Files, base: Files | None) -> bytes:
    own_table = read_table(files)
    table = own_table if base is None else read_table(base)
    changed = {name: data for name, data in files.items() if not base or base.get(name) != data}
    renderings = find_renderings(table, changed)[:_MOST_RENDERINGS]
    patcher = Patcher(_source(table, renderings, base))
    parts = [varint(len(renderings)), *(r.to_bytes() for r in renderings), varint(len(files))]
    parts += [sized(name.encode()) + patcher.patch(data) for name, data in files.items()]
    digest, layout = _hash(files, _DIGEST_BYTES), compress(b"".join(parts), _dictionary(base))
    if base is not None:
        return Sections(digest, _hash(base, _PIN_BYTES), layout).to_bytes()
    spelled, numbers, merges = encode_table(table)
    return Sections(digest, b"", layout, compress(spelled, _DICTIONARY), numbers, merges).to_bytes()


def read(sections: Sections, base: Files | None) -> Files:
    wanted = f"the tokenizer whose files have sha256 {sections.pin.hex()}..."
    if sections.pin and base is None:
        raise InputError(f"holds only a difference; give its base, {wanted}")
    if base is not None and _hash(base, _PIN_BYTES) != sections.pin:
        raise InputError(
            f"{base.name} is the wrong base: its files ({', '.join(base)}) have sha256 "
            f"{base.sha256[: 2 * _PIN_BYTES]}..., and this needs {wanted}"
        )
    reader = Reader(decompress(sections.layout, _dictionary(base)))
    check_size(count := reader.varint(), _MOST_RENDERINGS, "renderings")
    renderings = [Rendering.read(reader) for _ in range(count)]
    if base is None:
        spelled = decompress(sections.spelled, _DICTIONARY)
        table = decode_table(spelled, sections.numbers, sections.merges)
    else:
        table = read_table(base)
    source = _source(table, renderings, base)
    check_size(count := reader.varint(), MAX_FILES, "files")
    contents: dict[str, bytes] = {}
    for _ in range(count):
        name = binary.text_of(reader.sized())
        contents[name] = _apply_patch(reader, source, sum(map(len, contents.values())))
    files = Files(contents)
    if _hash(files, _DIGEST_BYTES) != sections.digest:
        raise InputError("corrupt: its files do not match their hash")
    return files


def _hash(files: Files, nbytes: int) -> bytes:
    return bytes.fromhex(files.sha256)[:nbytes]


class Patcher:
    def __init__(self, source: bytes) -> None:
        self._source = source
        starts = range(0, len(source) - _BLOCK + 1, _BLOCK)
        self._blocks = {source[at : at + _BLOCK]: at for at in reversed(starts)}

    def patch(self, data: bytes) -> bytes:
        """Encode as plain bytes and copies (length, offset) in turn; length 0 ends it."""
        parts, done, at, copied_to = [], 0, 0, 0
        while at + _BLOCK <= len(data):
            if (origin := self._blocks.get(data[at : at + _BLOCK])) is None:
                at += 1
                continue
            while at > done and origin and data[at - 1] == self._source[origin - 1]:
                at, origin = at - 1, origin - 1
            length, jump = _shared(data, at, self._source, origin), origin - copied_to
            parts += [sized(data[done:at]), varint(length), varint(2 * abs(jump) - (jump < 0))]
            done = at = at + length
            copied_to = origin + length
        return b"".join([*parts, sized(data[done:]), varint(0)])


def _shared(a: bytes, a_start: int, b: bytes, b_start: int) -> int:
    length, step = 0, _BLOCK
    while step:
        part = a[a_start + length : a_start + length + step]
        if len(part) == step and b.startswith(part, b_start + length):
            length, step = length + step, 2 * step
        else:
            step //= 2
    return length


def _apply_patch(reader: Reader, source: bytes, written: int) -> bytes:
    """Decode one file. `written` bytes of earlier files count towards the size limit."""
    data, copied_to = bytearray(reader.sized()), 0
    while length := reader.varint():
        jump = reader.varint()
        origin = copied_to + (-(jump + 1) // 2 if jump % 2 else jump // 2)
        copied_to = origin + length
        if origin < 0 or copied_to > len(source) or length < _BLOCK:
            raise InputError("corrupt: it copies from outside its source")
        check_size(written + len(data) + length)
        data += source[origin:copied_to] + reader.sized()
    return bytes(data)
