"""Bounded reads, and atomic writes that replace nothing of value."""

import io
import json
import lzma
import os
import re
import secrets
import shutil
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, AnyStr, BinaryIO

from workbench.core.errors import InputError

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 100_000_000
_MOST_SYNCED_ALONE = 1000  # past this, one flush of all disks beats a wait for each file
_LOCK_SECONDS = 3
OUR_SUFFIXES = (".wbk", ".genesis", ".gguf", ".capsule", ".calibration")
_NOT_CONTENT = r"\..*\.partial|lost\+found"  # of a killed run, and of a new disk
_LFS_POINTER, _MOST_POINTER_BYTES = b"version https://git-lfs.github.com/spec/", 1024
# A repository's own files, and the store that repositories share.
_HUB_CACHE = r"/(models|datasets|spaces)--[^/]+/(blobs|snapshots)/|/blobs/\w\w/[0-9a-f]{64}$"


def bundled(*parts: str) -> Path:
    """Locate a file that ships with the project, in an installed package or a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "_bundled"
    return (installed if installed.is_dir() else package.parent).joinpath(*parts)


def as_path(path: StrPath) -> Path:
    """Make a `Path`, expanding a leading `~`. `./~` stays a file of that name."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"need a path or a name; got {type(path).__name__}")
    meant = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises on an unknown user)
    return meant.absolute() if str(meant).startswith("~") else meant  # or it would expand next time


@contextmanager
def _os_errors(path: StrPath, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot {action} it: {error.strerror or error}") from error


def strip_bom(text: AnyStr) -> AnyStr:
    return text.removeprefix("\ufeff" if isinstance(text, str) else "\ufeff".encode())


def decode_text(data: bytes, what: object) -> str:
    try:
        return strip_bom(data.decode())
    except UnicodeDecodeError as error:
        raise InputError(f"{what}: not UTF-8 at byte {error.start}; save it as UTF-8") from None


def clean_text(data: bytes, what: object) -> str:
    """Decode UTF-8 text, without its BOM and with every line ending as a newline."""
    return decode_text(data, what).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: StrPath) -> str:
    return clean_text(read_bytes(path, MAX_TEXT_BYTES), path)


def read_bytes(path: StrPath, limit: int) -> bytes:
    with reading(path) as reader:
        if reader.size > limit or len(data := reader.file.read()) > limit:
            raise reader.error(f"larger than the limit of {limit:,} bytes")
        return data


def json_object(text: str, what: object) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{what}: expected a JSON object, found a {type(value).__name__}")
    return value


def read_json_object(path: StrPath) -> dict[str, Any]:
    return json_object(read_text(path), path)


def inflate(inflater: Any, data: bytes, limit: int) -> bytes:
    """Decompress a whole stream of at most `limit` bytes, with zlib's, lzma's or bz2's object."""
    try:
        content: bytes = inflater.decompress(data, limit + 1)
    except (zlib.error, lzma.LZMAError, OSError) as error:
        raise InputError(f"corrupt, or of another format: {error}") from None
    if len(content) > limit:
        raise InputError(f"corrupt: it inflates past the limit of {limit:,} bytes")
    if not inflater.eof:
        raise InputError("cut short or corrupt: its compressed stream does not end")
    return content


class Reader:
    """Reads a binary file or bytes, checking each size against what is left before allocating."""

    def __init__(self, source: BinaryIO | bytes, path: StrPath = "") -> None:
        self.file, self.path = io.BytesIO(source) if isinstance(source, bytes) else source, path
        self.size = len(source) if isinstance(source, bytes) else os.fstat(source.fileno()).st_size

    @property
    def position(self) -> int:
        return self.file.tell()

    @property
    def left(self) -> int:
        return self.size - self.file.tell()

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}: {cause}" if self.path else cause)

    def require(self, count: int, what: str) -> None:
        if (missing := count - self.left) > 0:
            raise self.error(f"cut short or corrupt: {what} needs {missing:,} more bytes")

    def skip(self, count: int, what: str) -> None:
        self.require(count, what)
        self.file.seek(count, os.SEEK_CUR)

    def take(self, count: int, what: str = "it") -> bytes:
        self.require(count, what)
        return self.file.read(count)

    def rest(self) -> bytes:
        return self.file.read()

    def unpack(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.take(struct.calcsize(layout), what))

    def text(self, count: int, what: str) -> str:
        try:
            return self.take(count, what).decode()
        except UnicodeDecodeError:
            raise self.error(f"corrupt: {what} is not UTF-8") from None

    def integer(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes))

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            byte = self.integer(1)
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise self.error("corrupt: a number never ends")

    def sized(self) -> bytes:
        return self.take(self.varint())


@contextmanager
def reading(path: StrPath, offset: int = 0) -> Iterator[Reader]:
    with _os_errors(path, "read"), as_path(path).open("rb") as file:
        reader = Reader(file, path)
        if reader.size < _MOST_POINTER_BYTES and file.peek().startswith(_LFS_POINTER):
            raise reader.error("is a Git LFS pointer, not the file itself; run `git lfs pull`")
        if offset:  # a pipe cannot seek
            file.seek(offset)
        yield reader


@contextmanager
def _staged(path: StrPath) -> Iterator[Path]:
    """Yield a temporary name that becomes `path` on success, and is removed on failure."""
    with _os_errors(path, "write"):
        target = as_path(path).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        # Windows renames nothing onto a folder, and no system does onto a mount point.
        home = target if target.is_dir() else target.parent
        staging = home / f".{target.name[:64]}.{secrets.token_hex(4)}.partial"
        try:
            yield staging
            _sync([p for p in staging.rglob("*") if p.is_file()] if staging.is_dir() else [staging])
            if target.is_file():
                shutil.copymode(target, staging)
            if home == target:
                _move_up(staging)
            else:
                staging.replace(target)
        finally:
            if staging.is_dir():
                shutil.rmtree(staging)
            else:
                staging.unlink(missing_ok=True)


def _move_up(staging: Path) -> None:
    """Move all that a folder holds into its empty parent, or nothing."""
    check_new_folder(staging.parent)
    with ExitStack() as undo:
        for entry in list(staging.iterdir()):
            undo.callback(entry.rename(staging.parent / entry.name).rename, entry)
        undo.pop_all()


def _sync(paths: list[Path]) -> None:
    if len(paths) > _MOST_SYNCED_ALONE and hasattr(os, "sync"):
        os.sync()
        return
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def in_hub_cache(path: Path) -> bool:
    return bool(re.search(_HUB_CACHE, path.as_posix()))


def check_output(path: StrPath, *inputs: StrPath | None) -> None:
    """Refuse to write a file where it cannot go, or in the place of one that must stay.

    A folder among the `inputs` stands for all its files but those of the kinds that we write.
    """
    with _os_errors(path, "write"):
        target = Path(os.path.realpath(named := as_path(path)))
        folder = next(parent for parent in (*target.parents, target) if parent.exists())
        if named.is_dir():
            reason = "is a folder; name a file"
        elif named.exists() and not named.is_file():
            reason = "is a device or a pipe; name a plain file"
        elif not folder.is_dir() or not os.access(folder, os.W_OK):
            reason = f"cannot write it: {folder} is not a folder that you may write in"
        elif not target.exists():
            return
        elif in_hub_cache(target):
            reason = "is in the hub's cache, which other programs share; write somewhere else"
        elif any(map(target.samefile, _files_of(inputs))):
            reason = "is one of the input's own files; write somewhere else"
        elif not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
            reason = "is write-protected; write somewhere else, or make it writable"
        else:
            return
    raise InputError(f"{path}: {reason}")


def _files_of(inputs: Iterable[StrPath | None]) -> Iterator[Path]:
    named = (as_path(source) for source in inputs if source)
    for source in filter(os.path.exists, named):
        inside = chain(source.glob("*"), source.glob("*/*"))
        others = (path for path in inside if path.suffix.lower() not in OUR_SUFFIXES)
        yield from filter(os.path.isfile, chain([source], others))


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Keep other writers out between reading a file and replacing it."""
    from filelock import FileLock, Timeout

    with _os_errors(path, "write"):
        target = as_path(path).resolve()
        lock = FileLock(target.with_name(f".{target.name[:64]}.lock"), timeout=_LOCK_SECONDS)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"{path}: another edit of it is under way; try again") from None
    try:
        yield
    finally:
        # Safe while it is held: a waiter that gets a removed file opens the name again.
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def atomic_file(path: StrPath, *inputs: StrPath | None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all, if `check_output` allows it."""
    check_output(path, *inputs)
    with _staged(path) as staging, staging.open("xb") as file:
        yield file


def check_new_folder(path: StrPath) -> None:
    with _os_errors(path, "write"):
        target = as_path(path)
        held = (p for p in target.iterdir() if not re.fullmatch(_NOT_CONTENT, p.name))
        if target.exists() and (not target.is_dir() or any(held)):
            raise InputError(f"{path}: already exists and is not an empty folder; choose another")
        if target.resolve() == Path.cwd():
            raise InputError(f"{path}: is the current folder; name a new folder inside it")


def check_space(folder: Path, nbytes: int, what: object) -> None:
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise InputError(f"{what}: needs {nbytes:,} bytes, but the disk has {free:,} free")


@contextmanager
def atomic_folder(path: StrPath, *, needs_bytes: int = 0) -> Iterator[Path]:
    """Fill a folder that appears whole or not at all. It never replaces existing files."""
    check_new_folder(path)
    with _staged(path) as staging:
        staging.mkdir()
        check_space(staging, needs_bytes, path)
        yield staging
