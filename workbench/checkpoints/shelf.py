"""Work in progress on disk, which outlives a kill: each entry is whole or absent."""

import hashlib
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors.torch import load, save
from torch import Tensor

from workbench.core.errors import InputError
from workbench.core.files import atomic_file

_OWNER = "workbench-job"


class Shelf:
    """Entries by key, in `folder`; with none, in one that lasts as long as this object."""

    def __init__(self, folder: Path | None = None) -> None:
        if folder is None:
            folder = Path(tempfile.mkdtemp(prefix="workbench-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()[:32]

    def __contains__(self, key: str) -> bool:
        return self.path(key).exists()

    def write(self, key: str, data: bytes = b"") -> None:
        with atomic_file(self.path(key)) as file:
            file.write(data)

    def read(self, key: str) -> bytes:
        return self.path(key).read_bytes()

    def put(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        self.write(key, save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}))

    def get(self, key: str) -> dict[str, Tensor]:
        return load(self.read(key))

    def drop(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)


@contextmanager
def resumable(folder: Path, job: str) -> Iterator[Shelf]:
    """A shelf with what this very `job` left there, if anything. It is removed on success."""
    if folder.exists() and not (folder.is_dir() and _is_ours(folder)):
        raise InputError(f"{folder}: is needed for work in progress, but holds something else")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _OWNER)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{folder}: another run is using it") from None
    own, done = folder / f"{_OWNER}-{job}", False
    try:
        for other in folder.iterdir():
            if other.is_dir() and other != own:
                shutil.rmtree(other)
        own.mkdir(exist_ok=True)
        yield Shelf(own)
        done = True
    finally:
        if done or not any(own.glob("[!.]*")):
            shutil.rmtree(own, ignore_errors=True)
        # Windows and NFS keep a file for as long as it is open, and so its folder too.
        lock.release()
        if not own.exists():
            with suppress(OSError):  # another run may have begun, or it is a link or a mount point
                Path(lock.lock_file).unlink(missing_ok=True)
                folder.rmdir()


def _is_ours(folder: Path) -> bool:
    """The lock's own file may go with the lock, so jobs' folders count too."""
    return all(
        p.name == _OWNER or (p.is_dir() and p.name.startswith(f"{_OWNER}-"))
        for p in folder.iterdir()
    )
