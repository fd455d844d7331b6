"""What both capsule formats are made of: limits, varints, text and stock compressors."""

import bz2
import lzma
import zlib

from workbench.core.errors import InputError
from workbench.core.files import Reader, inflate

MAX_BYTES = 256_000_000
MAX_ENTRIES = 4_000_000


def check_size(nbytes: int, limit: int = MAX_BYTES, unit: str = "bytes") -> None:
    if nbytes > limit:
        raise InputError(f"it holds more than the limit of {limit:,} {unit}")


def varint(value: int) -> bytes:
    """Encode a number in seven bits a byte, lowest first; the top bit says that more follow.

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


_DEFLATE, _LZMA, _BZIP2 = range(3)
_LZMA_FILTERS = [{"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": 1 << 23, "pb": 0}]


def compress(data: bytes, dictionary: bytes) -> bytes:
    """Compress with the best of deflate, LZMA and bzip2. Only deflate uses the `dictionary`."""
    deflater = zlib.compressobj(9, wbits=-15, memLevel=9, zdict=dictionary)
    tries = {
        _DEFLATE: deflater.compress(data) + deflater.flush(),
        _LZMA: lzma.compress(data, lzma.FORMAT_RAW, filters=_LZMA_FILTERS),
        _BZIP2: bz2.compress(data),
    }
    return min((bytes([method]) + packed for method, packed in tries.items()), key=len)


def decompress(data: bytes, dictionary: bytes) -> bytes:
    inflaters = {
        _DEFLATE: zlib.decompressobj(-15, dictionary),
        _LZMA: lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=_LZMA_FILTERS),
        _BZIP2: bz2.BZ2Decompressor(),
    }
    if (method := Reader(data).integer(1)) not in inflaters:
        raise InputError(f"corrupt: unknown compressor {method}")
    return inflate(inflaters[method], data[1:], MAX_BYTES)
