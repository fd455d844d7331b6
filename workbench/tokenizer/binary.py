"""Varints, a checked cursor over bytes, and inflating within a limit."""

import bz2
import lzma
import zlib
from typing import Any

from workbench.core.errors import InputError

MAX_BYTES = 256_000_000
MAX_ENTRIES = 4_000_000


def check_size(nbytes: int, limit: int = MAX_BYTES, unit: str = "bytes") -> None:
    if nbytes > limit:
        raise InputError(f"it holds more than the limit of {limit:,} {unit}")


def varint(value: int) -> bytes:
    """Seven bits a byte, lowest first; the top bit says that more follow.

    >>> varint(300).hex()
    'ac02'
    """
    out = bytearray()
    while value > 127:
        out.append(value & 127 | 128)
        value >>= 7
    return bytes([*out, value])


def sized(data: bytes) -> bytes:
    return varint(len(data)) + data


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")  # JSON can spell half of a surrogate pair


def text_of(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise InputError("corrupt: a name or token is not UTF-8") from None


class Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    @property
    def left(self) -> int:
        return len(self._data) - self._at

    def take(self, count: int) -> bytes:
        if count > self.left:
            raise InputError(f"cut short or corrupt: it needs {count - self.left:,} more bytes")
        self._at += count
        return self._data[self._at - count : self._at]

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes))

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            byte = self.integer(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise InputError("corrupt: a number never ends")

    def sized(self) -> bytes:
        return self.take(self.varint())


def inflate(inflater: Any, data: bytes) -> bytes:
    try:
        content: bytes = inflater.decompress(data, MAX_BYTES + 1)
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise InputError(f"corrupt, or not a capsule: {error}") from None
    check_size(len(content))
    if not inflater.eof:
        raise InputError("cut short: its compressed stream does not end")
    return content


_DEFLATE, _LZMA, _BZIP2 = range(3)
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 23, "pb": 0}]


def squeeze(data: bytes, familiar: bytes) -> bytes:
    """The shortest of three stock compressors. Deflate may quote the `familiar` bytes."""
    deflater = zlib.compressobj(9, wbits=-15, memLevel=9, zdict=familiar)
    tries = {
        _DEFLATE: deflater.compress(data) + deflater.flush(),
        _LZMA: lzma.compress(data, lzma.FORMAT_RAW, filters=_LZMA_FILTERS),
        _BZIP2: bz2.compress(data),
    }
    return min((bytes([method]) + packed for method, packed in tries.items()), key=len)


def unsqueeze(data: bytes, familiar: bytes) -> bytes:
    inflaters = {
        _DEFLATE: zlib.decompressobj(-15, familiar),
        _LZMA: lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_LZMA_FILTERS),
        _BZIP2: bz2.BZ2Decompressor(),
    }
    if (method := Cursor(data).integer(1)) not in inflaters:
        raise InputError(f"corrupt: unknown compressor {method}")
    return inflate(inflaters[method], data[1:])
