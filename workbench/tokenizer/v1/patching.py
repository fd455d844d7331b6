"""A file as plain bytes and copies from a source that the reader can rebuild."""

from workbench.core.errors import InputError
from workbench.core.files import Reader
from workbench.tokenizer.binary import check_size, sized, varint

_BLOCK = 40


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


def apply_patch(reader: Reader, source: bytes, written: int) -> bytes:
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
