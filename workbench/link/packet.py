"""Packet format version 1. docs/packets.md gives the layout byte by byte."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from workbench.core.errors import InputError, check_choice, check_count
from workbench.link.codes import CODES

VERSION = 1
MAX_PACKET_BYTES = 65535
MAX_TRANSFER_BYTES = 4_000_000_000
HASH_BYTES, ID_BYTES, CHECK_BYTES = 16, 2, 3
END_MARK = b"\x80"
TRAILER_BYTES = len(END_MARK) + HASH_BYTES

# Three counters share n bytes as the digits of one number: its base is the cube root of 256ⁿ.
BASES = dict(enumerate((6, 40, 256, 1625, 10321, 65536, 416127, 2642245, 16777216), 1))
MAX_PACKETS = max(BASES.values())


def overhead(counter_bytes: int) -> int:
    return 1 + ID_BYTES + counter_bytes + CHECK_BYTES


@dataclass(frozen=True)
class Layout:
    """`data` packets and their parity make `total` packets. Packet i is in block i mod `blocks`."""

    code: str
    data: int
    total: int
    packet_size: int
    counter_bytes: int

    def __post_init__(self) -> None:
        check_choice("code", self.code, CODES)
        check_choice("counter_bytes", self.counter_bytes, BASES)
        check_count("packet_size", self.packet_size, overhead(self.counter_bytes) + 1)
        most = min(CODES[self.code].most_packets(self.data), BASES[self.counter_bytes])
        if not 1 <= self.data <= self.total <= most:
            raise InputError(
                f"{self.code} can send {self.data:,} data packets as {self.data:,} to {most:,} "
                f"packets, not {self.total:,}"
            )
        if self.packet_size > MAX_PACKET_BYTES or self.nbytes > MAX_TRANSFER_BYTES:
            raise InputError(
                f"{self.total:,} packets of {self.packet_size:,} bytes pass the limit of "
                f"{MAX_PACKET_BYTES:,} bytes a packet or {MAX_TRANSFER_BYTES:,} a transfer"
            )

    @cached_property
    def body_size(self) -> int:
        return self.packet_size - overhead(self.counter_bytes)

    @cached_property
    def blocks(self) -> int:
        return CODES[self.code].blocks(self.data, self.total)

    @property
    def nbytes(self) -> int:
        """The bytes of all packets."""
        return self.total * self.packet_size

    def data_in(self, block: int) -> int:
        return len(range(block, self.data, self.blocks))

    def total_in(self, block: int) -> int:
        return len(range(block, self.total, self.blocks))


def digest(payload: bytes) -> bytes:
    return hashlib.sha256(payload).digest()[:HASH_BYTES]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)[-CHECK_BYTES:]


def build(layout: Layout, transfer: bytes, index: int, body: bytes) -> bytes:
    base, size = BASES[layout.counter_bytes], layout.counter_bytes
    first = VERSION << 6 | list(CODES).index(layout.code) << 4 | size
    counters = ((layout.data - 1) * base + layout.total - 1) * base + index
    checked = b"".join([first.to_bytes(), transfer, counters.to_bytes(size), body])
    return checked + _checksum(checked)


def parse(packet: bytes) -> tuple[Layout, bytes, int, bytes]:
    """Return a packet's layout, transfer id, index and body, or raise the reason to ignore it."""
    if len(packet) <= overhead(1) or _checksum(packet[:-CHECK_BYTES]) != packet[-CHECK_BYTES:]:
        raise InputError("damaged or not a packet")
    if packet[0] >> 6 != VERSION:
        raise InputError(f"of format version {packet[0] >> 6}, which this release cannot read")
    size, start = packet[0] & 15, 1 + ID_BYTES
    shape, index = divmod(int.from_bytes(packet[start : start + size]), BASES.get(size, 1))
    layout = _layout(packet[0], shape, len(packet))
    if layout is None or index >= layout.total:
        raise InputError("with an impossible header")
    return layout, packet[1:start], index, packet[start + size : -CHECK_BYTES]


@lru_cache(maxsize=64)
def _layout(first: int, shape: int, packet_size: int) -> Layout | None:
    try:
        data, total = divmod(shape, BASES[first & 15])
        return Layout(list(CODES)[first >> 4 & 3], data + 1, total + 1, packet_size, first & 15)
    except (InputError, LookupError):
        return None
