"""Packets on disk: a folder with a file for each, or all of them in one file."""

import json
import struct
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from workbench.core.errors import InputError, naming
from workbench.core.files import (
    StrPath,
    as_path,
    atomic_file,
    atomic_folder,
    read_json_object,
    reading,
)
from workbench.core.progress import progress
from workbench.link import chirp28
from workbench.link.packet import MAX_PACKET_BYTES
from workbench.link.transfer import Receiver

MAX_FILES = 1_000_000
# No packet starts with a zero byte.
_MAGIC, _VERSION, _HEADER = b"\0WBP", 1, struct.Struct(">4sBH")


def save(packets: Sequence[bytes], path: StrPath, *, single_file: bool = False) -> None:
    """Write packets of one size to a new folder, one `.bin` each, or to a single file."""
    size = len(packets[0]) if packets else 1
    if single_file:
        with atomic_file(path) as file:
            file.write(_HEADER.pack(_MAGIC, _VERSION, size))
            for data in progress(packets, "writing"):
                if len(data) != size:
                    raise InputError(f"{path}: one file cannot hold packets of different sizes")
                file.write(data)
        return
    if len(packets) > MAX_FILES:
        raise InputError(
            f"{path}: {len(packets):,} packets pass the limit of {MAX_FILES:,} files in a folder; "
            "use --single-file"
        )
    digits = len(str(len(packets) - 1))
    with atomic_folder(path, needs_bytes=size * len(packets)) as folder:
        for index, data in enumerate(progress(packets, "writing")):
            (folder / f"packet_{index:0{digits}}.bin").write_bytes(data)


def save_chirp28(payload: bytes, folder: StrPath) -> None:
    """Write Chirp-28 packets and their manifest, under the original names."""
    packets = chirp28.split(payload)
    with atomic_folder(folder) as staging:
        for index, data in enumerate(packets):
            (staging / f"packet_tokenizer_{index}.bin").write_bytes(data)
        (staging / chirp28.MANIFEST).write_bytes(
            json.dumps(chirp28.manifest(payload), indent=2).encode()
        )


def load(path: StrPath) -> Iterator[bytes]:
    """Read all that may be packets from a folder's files, or one file, without checking them."""
    if not as_path(path).is_dir():
        return _read(as_path(path))
    files = sorted(file for file in as_path(path).iterdir() if file.is_file())
    return chain.from_iterable(map(_read, files))


def _read(path: Path) -> Iterator[bytes]:
    with reading(path) as reader:
        start = reader.file.read(_HEADER.size)
        if len(start) < _HEADER.size or not start.startswith(_MAGIC):
            yield start + reader.file.read(MAX_PACKET_BYTES)
            return
        _, version, size = _HEADER.unpack(start)
        if version != _VERSION or not size:
            raise reader.error(
                f"a packet file of version {version} with {size}-byte packets cannot be read"
            )
        while data := reader.file.read(size):
            yield data


def receive(path: StrPath, transfer: str | None = None) -> bytes:
    """Rebuild the payload from the packets in a folder or file, in our format or in Chirp-28."""
    receiver, chirps = Receiver(transfer), []
    for data in progress(load(path), "receiving"):
        receiver.add(data)
        if chirp28.is_packet(data):
            chirps.append(data)
    manifest_path = as_path(path) / chirp28.MANIFEST
    is_chirp28 = not transfer and len(chirps) > receiver.packets
    manifest = read_json_object(manifest_path) if is_chirp28 and manifest_path.exists() else None
    with naming(path):
        return chirp28.join(chirps, manifest) if is_chirp28 else receiver.payload()
