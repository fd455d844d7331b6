"""Three erasure codes behind one interface. Each works on one block, with a packet per row."""

from abc import ABC, abstractmethod
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from workbench.core.errors import InputError
from workbench.link import reed_solomon
from workbench.link.reed_solomon import Bodies, Positions


class Code(ABC):
    @abstractmethod
    def blocks(self, data: int, total: int) -> int:
        """Return the number of blocks for `data` packets, which with parity are `total`."""

    @abstractmethod
    def most_packets(self, data: int) -> int: ...

    @abstractmethod
    def parity(self, rows: Bodies, count: int) -> Bodies: ...

    @abstractmethod
    def repair(self, known: Positions, rows: Bodies, lost: Positions, data: int) -> Bodies | None:
        """Rebuild the `lost` data rows from at least `data` known ones; None if that fails."""

    def success(self, spare: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the chance of a repair with this many packets more than the block's data."""
        return np.ones(len(spare))


class Xor(Code):
    """One parity packet per block: the XOR of the survivors is the lost packet."""

    def blocks(self, data: int, total: int) -> int:
        return max(total - data, 1)

    def most_packets(self, data: int) -> int:
        return 2 * data

    def parity(self, rows: Bodies, count: int) -> Bodies:
        parity: Bodies = np.bitwise_xor.reduce(rows, keepdims=True)
        return parity

    def repair(self, known: Positions, rows: Bodies, lost: Positions, data: int) -> Bodies:
        return self.parity(rows, 1)


class ReedSolomon(Code):
    def blocks(self, data: int, total: int) -> int:
        return -(-total // reed_solomon.MOST_PACKETS)

    def most_packets(self, data: int) -> int:
        return reed_solomon.MOST_PACKETS * data

    def parity(self, rows: Bodies, count: int) -> Bodies:
        return reed_solomon.interpolate(np.arange(len(rows)), rows, len(rows) + np.arange(count))

    def repair(self, known: Positions, rows: Bodies, lost: Positions, data: int) -> Bodies:
        return reed_solomon.interpolate(known[:data], rows[:data], lost)


class RaptorQ(Code):
    """RFC 6330, through `raptorq`, which panics on malformed input: it sees only what we build."""

    # Together these stay under the 10 MB at which the library would cut a block up itself.
    _MOST_DATA, _COLUMNS_AT_ONCE = 16384, 512
    _ALIGNMENT, _ID_BYTES = 8, 4

    def blocks(self, data: int, total: int) -> int:
        return -(-data // self._MOST_DATA)

    def most_packets(self, data: int) -> int:
        return 256 * data

    def success(self, spare: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return RFC 6330's bound: 1 failure in 100, and 100 times fewer with each spare."""
        return np.asarray(1 - 0.01 ** np.minimum(spare + 1, 10))

    def parity(self, rows: Bodies, count: int) -> Bodies:
        parts = []
        for strip in self._strips(rows):
            encoder = _raptorq().Encoder.with_defaults(strip.tobytes(), strip.shape[1])
            packets = b"".join(encoder.get_encoded_packets(count)[len(rows) :])
            parts.append(np.frombuffer(packets, np.uint8).reshape(count, -1)[:, self._ID_BYTES :])
        return np.hstack(parts)[:, : rows.shape[1]]

    def repair(self, known: Positions, rows: Bodies, lost: Positions, data: int) -> Bodies | None:
        parts = []
        for strip in self._strips(rows):
            decoder = _raptorq().Decoder.with_defaults(data * strip.shape[1], strip.shape[1])
            tries = (
                decoder.decode(position.to_bytes(self._ID_BYTES) + row.tobytes())
                for position, row in zip(known.tolist(), strip, strict=True)
            )
            if (decoded := next(filter(None, tries), None)) is None:
                return None
            parts.append(np.frombuffer(decoded, np.uint8).reshape(data, -1)[lost])
        return np.hstack(parts)[:, : rows.shape[1]]

    def _strips(self, rows: Bodies) -> list[Bodies]:
        # Columns are coded apart, so the zeros that align them stay zero and need not be sent.
        padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % self._ALIGNMENT)))
        width = self._COLUMNS_AT_ONCE
        return np.hsplit(padded, range(width, padded.shape[1], width))


def _raptorq() -> ModuleType:
    try:
        import raptorq
    except ImportError:
        raise InputError(
            "RaptorQ needs the raptorq extra: pip install -e '.[raptorq]' in the checkout"
        ) from None
    module: ModuleType = raptorq
    return module


# A packet names its code by its place here.
CODES: dict[str, Code] = {"xor": Xor(), "rs": ReedSolomon(), "raptorq": RaptorQ()}
