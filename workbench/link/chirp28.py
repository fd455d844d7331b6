"""Chirp-28, the original packets: 27 bodies and their XOR, with no length or checksum.

It holds 6,804 bytes and repairs one loss. `workbench.link.split` has neither limit.
"""

import hashlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from workbench.core.errors import InputError, warn
from workbench.core.files import inflate
from workbench.link.transfer import IncompleteTransfer

__all__ = ["CAPACITY", "join", "manifest", "split"]

PACKETS, PACKET_SIZE, _MARK, _HEADER = 28, 255, 0xBB, 3
CAPACITY = (PACKETS - 1) * (PACKET_SIZE - _HEADER)
_MOST_INFLATED = 1032 * CAPACITY  # all that deflate can reach
MANIFEST = "manifest_tokenizer.json"

_FILLER = b"ip zymatica.space "
_ABSOLUTE, _REFERENCE = b"\xc5TK\x01", b"\xc5TK\x02"
_INSTEAD = "use the general packets instead (no --chirp28, or link.split)"


def check_fits(payload: bytes) -> None:
    if len(payload) > CAPACITY:
        raise InputError(f"Chirp-28 holds {CAPACITY:,} bytes, not {len(payload):,}; {_INSTEAD}")


def split(payload: bytes) -> list[bytes]:
    """Make the 28 packets. If the payload is no zlib stream, only the manifest has its length."""
    check_fits(payload)
    if _inflated(payload)[1] != len(payload):
        warn("this is not a capsule, so its Chirp-28 packets can be read only with their manifest")
    return _packets(payload)


def _packets(payload: bytes) -> list[bytes]:
    filled = (payload + _FILLER * (CAPACITY // len(_FILLER)))[:CAPACITY]
    bodies = np.frombuffer(filled, np.uint8).reshape(PACKETS - 1, -1)
    rows = [*bodies, np.bitwise_xor.reduce(bodies)]
    return [bytes([_MARK, index, PACKETS]) + row.tobytes() for index, row in enumerate(rows)]


def _inflated(data: bytes) -> tuple[bytes, int | None]:
    """Decompress a leading zlib stream, and return its content and where it ends."""
    inflater = zlib.decompressobj()
    try:
        return inflate(inflater, data, _MOST_INFLATED), len(data) - len(inflater.unused_data)
    except InputError:
        return b"", None


def manifest(payload: bytes) -> dict[str, Any]:
    check_fits(payload)
    content = _inflated(payload)[0]
    return {
        "protocol": "Tokenizer Chirp-28 v1.0",
        "method": "L7:QualiaSeed+L5:BaseReference+ZLIB+FEC",
        "watermark": _FILLER.decode().strip(),
        "mode": {_ABSOLUTE: "absolute", _REFERENCE: "reference"}.get(content[:4], "raw"),
        "base_oracle": content[6:].decode(errors="replace") if content[:4] == _REFERENCE else None,
        "num_packets": PACKETS,
        "packet_size": PACKET_SIZE,
        "compressed_bytes": len(payload),
        "sha256": hashlib.sha256(b"".join(_packets(payload))).hexdigest(),
    }


def is_packet(data: bytes) -> bool:
    return len(data) == PACKET_SIZE and data[0] == _MARK and data[1] < data[2] == PACKETS


def join(packets: Iterable[bytes], manifest: Mapping[str, Any] | None = None) -> bytes:
    """Rebuild the payload from any 27 packets, and check it against the manifest, if given."""
    found: dict[int, bytes] = {}
    for data in filter(is_packet, packets):
        if found.setdefault(data[1], data) != data:
            raise InputError(f"two different packets are numbered {data[1]}; remove the wrong one")
    lost = [index for index in range(PACKETS) if index not in found]
    if len(lost) > 1:
        raise IncompleteTransfer(
            f"packets {', '.join(map(str, lost))} are lost, and Chirp-28 repairs one: it needs "
            f"{len(lost) - 1} more; on a link that loses this many, {_INSTEAD}",
            len(lost) - 1,
        )
    bodies = np.zeros((PACKETS, PACKET_SIZE - _HEADER), np.uint8)
    for index, data in found.items():
        bodies[index] = np.frombuffer(data, np.uint8, offset=_HEADER)
    bodies[lost] = np.bitwise_xor.reduce(bodies)
    filled = bodies[:-1].tobytes()
    length = _inflated(filled)[1] if manifest is None else manifest.get("compressed_bytes")
    if type(length) is not int or not 0 <= length <= CAPACITY:
        raise InputError(
            "the packets hold no whole capsule: one is damaged, or they need their manifest"
            if manifest is None
            else f"the manifest's compressed_bytes is {length!r}"
        )
    rebuilt = _packets(filled[:length])
    if any(rebuilt[index] != data for index, data in found.items()):
        raise InputError("parity or filler is wrong: a packet is damaged; remove it to repair it")
    if manifest is not None and hashlib.sha256(b"".join(rebuilt)).hexdigest() != manifest.get(
        "sha256"
    ):
        raise InputError("the packets do not match the manifest's sha256")
    return filled[:length]
