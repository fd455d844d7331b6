"""A range coder, in integers alone, and small adaptive models for it.

A model is written once for both directions: each `code` call takes the value when writing and None
when reading, and returns the value either way.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from workbench.core.errors import InputError

# Totals stay far below the least range, so that rounding wastes nothing measurable.
_BYTES = 12
_TOP, _BOTTOM = 1 << 8 * _BYTES, 1 << 8 * (_BYTES - 1)


class Coder:
    """A range coder that writes if it is given no `data`, and reads otherwise."""

    def __init__(self, data: bytes | None = None) -> None:
        self._out, self._range, self._low = bytearray(), _TOP, 0
        self._data = None if data is None else data + bytes(_BYTES)
        if self._data is not None:
            self._low, self._read = int.from_bytes(self._data[:_BYTES]), _BYTES

    def peek(self, total: int) -> int:
        """When reading, return a point in the slice of `total` that was written next."""
        point = self._low // (self._range // total) if total else 0
        if point >= total:
            raise InputError("corrupt: its coded stream is impossible")
        return point

    def narrow(self, start: int, size: int, total: int) -> None:
        """Write, or step past, the slice [start, start + size) of `total`."""
        step = self._range // total
        self._range = step * size
        if self._data is None:
            self._low += step * start
            if self._low >= _TOP:
                self._carry()
            while self._range < _BOTTOM:
                self._out.append(self._low // _BOTTOM)
                self._low, self._range = self._low % _BOTTOM << 8, self._range << 8
            return
        self._low -= step * start
        while self._range < _BOTTOM:
            if self._read == len(self._data):
                raise InputError("corrupt: its coded stream ends early")
            self._low, self._range = self._low << 8 | self._data[self._read], self._range << 8
            self._read += 1

    def _carry(self) -> None:
        self._low -= _TOP
        at = len(self._out) - 1
        while self._out[at] == 255:
            self._out[at], at = 0, at - 1
        self._out[at] += 1

    def finish(self) -> bytes:
        self._low += _BOTTOM - 1  # rounded up, one byte lies in the range whatever zeros follow
        if self._low >= _TOP:
            self._carry()
        return bytes([*self._out, self._low // _BOTTOM])

    @property
    def bits(self) -> int:
        """When writing: the length so far, to within one bit."""
        return 8 * (len(self._out) + _BYTES) - self._range.bit_length()

    def uniform(self, value: int | None, count: int) -> int:
        value = self.peek(count) if value is None else value
        self.narrow(value, 1, count)
        return value

    def weighted(self, value: int | None, weights: Sequence[int]) -> int:
        if value is None:
            ends = list(accumulate(weights))
            value = bisect_right(ends, self.peek(ends[-1]))
            self.narrow(ends[value] - weights[value], weights[value], ends[-1])
        else:
            self.narrow(sum(weights[:value]), weights[value], sum(weights))
        return value


class Symbols:
    """Learns how often each of `count` symbols comes, and slowly forgets."""

    def __init__(self, count: int, memory: int = 1 << 16) -> None:
        self._weights, self._memory, self._seen = [1] * count, memory, 0

    def code(self, coder: Coder, value: int | None) -> int:
        value = coder.weighted(value, self._weights)
        self._weights[value] += 16
        self._seen += 1
        if self._seen == self._memory:
            self._weights, self._seen = [w + 1 >> 1 for w in self._weights], self._seen // 2
        return value


class Numbers:
    """Signed integers below 2⁶⁴: it learns their lengths in bits, and stores the bits plainly."""

    def __init__(self, memory: int = 1 << 16) -> None:
        self._lengths, self._signs = Symbols(65, memory), Symbols(2)

    def code(self, coder: Coder, value: int | None) -> int:
        writing = value is not None
        value = value or 0
        length = self._lengths.code(coder, abs(value).bit_length() if writing else None)
        if not length:
            return 0
        top = 1 << length - 1
        size = top + coder.uniform(abs(value) - top if writing else None, top)
        return -size if self._signs.code(coder, int(value < 0) if writing else None) else size


class FenwickTree:
    """A growing list with quick running sums: a Fenwick tree."""

    def __init__(self) -> None:
        self.of: list[int] = []
        self.total, self._tree = 0, [0]

    def append(self, weight: int) -> None:
        node, child, covered = len(self._tree), 1, weight
        while not node & child:
            covered, child = covered + self._tree[node - child], child * 2
        self._tree.append(covered)
        self.of.append(weight)
        self.total += weight

    def add(self, index: int, amount: int) -> None:
        self.of[index] += amount
        self.total += amount
        tree, node, size = self._tree, index + 1, len(self._tree)
        while node < size:
            tree[node] += amount
            node += node & -node

    def before(self, index: int) -> int:
        tree, total = self._tree, 0
        while index:
            total += tree[index]
            index &= index - 1
        return total

    def find(self, point: int) -> tuple[int, int]:
        """Return the index whose slice holds this point, and where that slice starts."""
        tree, size, index, left = self._tree, len(self._tree), 0, point
        step = 1 << size.bit_length() - 1
        while step:
            if index + step < size and tree[index + step] <= left:
                index += step
                left -= tree[index]
            step >>= 1
        return index, point - left

    def code(self, coder: Coder, index: int | None) -> int:
        if index is None:
            index, start = self.find(coder.peek(self.total))
        else:
            start = self.before(index)
        coder.narrow(start, self.of[index], self.total)
        return index
