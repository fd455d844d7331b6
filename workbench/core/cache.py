"""Finished work on disk, under keys made from content. A damaged entry counts as missing."""

import json
import os
import secrets
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors.torch import load, save
from torch import Tensor

from workbench.core.errors import InputError, log
from workbench.core.files import StrPath, as_path
from workbench.core.memory import gigabytes

# A key is "KIND/DIGEST". A full cache drops kinds in this order, and results never.
KINDS = ("activations", "matrices", "costs", "calibration", "results")
DEFAULT_LIMIT = 10_000_000_000
_LOCK, _DIGEST = "lock", "[0-9a-f]" * 32  # no other file is ever dropped


class DiskCache:
    """Entries in `folder`, or in a temporary one that lasts as long as this object.

    An entry is a file: the CRC-32 of its key and data, then the data. Any entry but a result may
    vanish, so a reader must be able to make it again. Processes can therefore share a folder.
    """

    def __init__(self, folder: Path | None = None, limit: int | None = None) -> None:
        self._given, self._is_fixed = folder, limit is not None
        self.limit = DEFAULT_LIMIT if limit is None else limit
        self.used: set[str] = set()

    @cached_property
    def folder(self) -> Path:
        if self._given:
            return self._given
        folder = Path(tempfile.mkdtemp(prefix="workbench-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def __contains__(self, key: str) -> bool:
        self.used.add(key)
        return (self.folder / key).exists()

    def read(self, key: str) -> bytes | None:
        """Return an entry's data; None if it is missing or damaged."""
        self.used.add(key)
        try:
            with (self.folder / key).open("rb", buffering=0) as file:
                stored, data = file.read(4), file.read()
            with suppress(PermissionError):
                os.utime(self.folder / key)
        except FileNotFoundError:
            return None
        if stored == _checksum(key, data):
            return data
        log.info(f"{self.folder / key}: is damaged, and is set aside")
        self.drop(key)
        return None

    def write(self, key: str, data: bytes) -> None:
        """Store an entry. It is not flushed, since the checksum shows a write that was lost."""
        self.used.add(key)
        if len(data) < self.limit < self._nbytes + 4 + len(data):
            self.shrink(0.9 * self.limit - len(data))
        if self._nbytes + 4 + len(data) > self.limit and not key.startswith("results/"):
            return
        partial = self.folder / f"{key}.{secrets.token_hex(4)}.partial"
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.writelines([_checksum(key, data), data])
            partial.replace(self.folder / key)
        except OSError as error:
            raise InputError(f"{self.folder}: cannot write in it: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)
        self._nbytes += 4 + len(data)

    def once(self, key: str, make: Callable[[], bytes]) -> bytes:
        """Return an entry, after making and storing it if need be."""
        if (data := self.read(key)) is None:
            self.write(key, data := make())
        return data

    def json(self, key: str, make: Callable[[], Any]) -> Any:
        """`once`, for a value that JSON can hold."""
        return json.loads(self.once(key, lambda: json.dumps(make()).encode()))

    def read_tensors(self, key: str) -> dict[str, Tensor] | None:
        return None if (data := self.read(key)) is None else load(data)

    def write_tensors(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        self.write(key, save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}))

    def drop(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def entries(self, kind: str) -> dict[str, os.stat_result]:
        """Return the keys of one kind, with their files' sizes and times."""
        found = {}
        for path in self.folder.glob(f"{kind}/{_DIGEST}*"):
            with suppress(FileNotFoundError):  # another process dropped it
                found[f"{kind}/{path.name}"] = path.stat()
        return found

    def sizes(self) -> dict[str, int]:
        return {kind: sum(file.st_size for file in self.entries(kind).values()) for kind in KINDS}

    @cached_property
    def _nbytes(self) -> int:
        return sum(self.sizes().values())

    def shrink(self, nbytes: float) -> None:
        """Drop entries until at most `nbytes` are left: by kind, and the longest unused first."""
        self._nbytes = sum(self.sizes().values())
        for entries in map(self.entries, KINDS[:-1]):
            for key in sorted(entries, key=lambda key: entries[key].st_mtime_ns):
                if self._nbytes <= nbytes:
                    return
                self.drop(key)
                self._nbytes -= entries[key].st_size

    def reserve(self, nbytes: int) -> None:
        """Refuse work that needs `nbytes` at once if they will not fit. A default limit grows."""
        if self._is_fixed and nbytes > self.limit:
            raise InputError(
                f"{self.folder}: this work needs {gigabytes(nbytes)} of disk, but its limit is "
                f"{gigabytes(self.limit)}; raise `disk`"
            )
        there = next(folder for folder in (self.folder, *self.folder.parents) if folder.exists())
        at_hand = self._nbytes + (free := shutil.disk_usage(there).free)
        if nbytes > at_hand:
            raise InputError(
                f"{self.folder}: work in progress: needs {nbytes - self._nbytes:,} bytes, but the "
                f"disk has {free:,} free"
            )
        if not self._is_fixed:
            self.limit = max(nbytes, min(max(self.limit, 2 * nbytes), at_hand * 9 // 10))


def _checksum(key: str, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(key.encode())).to_bytes(4)


def check_cache_folder(folder: Path) -> None:
    """Refuse a folder that holds anything but entries and hidden files."""
    names = {path.name for path in folder.glob("[!.]*")}
    if folder.exists() and not (folder.is_dir() and names <= {*KINDS, _LOCK}):
        raise InputError(f"{folder}: is needed to keep work in, but holds something else")


def work_cache(output: StrPath) -> DiskCache:
    """Return the cache in OUTPUT.work, which is not made until something is written."""
    check_cache_folder(folder := as_path(f"{output}.work"))
    return DiskCache(folder)


@contextmanager
def resuming(output: StrPath) -> Iterator[DiskCache]:
    """Lock OUTPUT.work for a command. On success, remove the entries that the command used."""
    cache = work_cache(output)
    (folder := cache.folder).mkdir(parents=True, exist_ok=True)
    try:
        (lock := FileLock(folder / _LOCK)).acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder}: another run is using it") from None
    try:
        for partial in folder.glob(f"*/{_DIGEST}.*.partial"):
            partial.unlink()
        yield cache
        for key in cache.used:
            cache.drop(key)
        if left := sum(cache.sizes().values()):
            log.info(f"{folder}: still holds {gigabytes(left)} of other work; it is safe to delete")
    finally:
        lock.release()  # Windows and NFS keep a file for as long as it is open, and so its folder
        if not any(folder.glob("*/*")):
            with suppress(OSError):  # another run may have begun, or it is a link or a mount point
                (folder / _LOCK).unlink(missing_ok=True)
                for empty in [*folder.iterdir(), folder]:
                    empty.rmdir()
