"""How much memory this process holds, and how much more it may take."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from workbench.core.errors import InputError
from workbench.core.sizes import Size, parse_size

# For cgroups 2 and 1, by controller: a group's limit, its use, and how its statistics start.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_GROUP_ROOT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_DEFAULT_SHARE = 0.8  # of what is free: other programs grow too
SLACK = 100_000_000

_trimmed_to = 0


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.0f} MB"


def held() -> int:
    return int(psutil.Process().memory_info().rss)


def trim(slack: int = 0) -> None:
    """Give freed memory back. glibc keeps it for as long as a small block lies above it.

    Taking it again is slow, so a loop does this only after the process has grown by `slack`.
    """
    global _trimmed_to
    if slack and held() < _trimmed_to + slack:
        return
    if sys.platform == "linux" and (give_back := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        give_back(0)
    _trimmed_to = held()


def free() -> int:
    """The least of what the machine, a container, Slurm or systemd, and `ulimit` leave."""
    left, process = [psutil.virtual_memory().available], psutil.Process()
    if sys.platform == "linux":
        own = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - used)
        left += _room_in_groups()
    return max(min(left), 0)


def _room_in_groups() -> Iterator[int]:
    """What each cgroup leaves, from this process's own up to the root. Cached files are free."""
    lines = _OWN_GROUPS.read_text(errors="replace").splitlines() if _OWN_GROUPS.exists() else []
    own = {name: path for _, name, path in (line.split(":", 2) for line in lines)}
    for controller, (limit, use, total) in _GROUP_FILES.items():
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (_GROUP_ROOT / controller / each for each in (group, *group.parents)):
            # A container shows only some groups, and a limit may be "max".
            with suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                statistics = (folder / "memory.stat").read_text()
                cached = re.findall(rf"^{total}(?:in)?active_file (\d+)", statistics, re.MULTILINE)
                yield room + sum(map(int, cached))


def spare(what: str, least: int, memory: Size | None, advice: str = "") -> int:
    """What is left of `memory`, the process's whole allowance, once it takes `least` more."""
    memory = None if memory is None else parse_size(memory, "memory")
    trim()
    now = held()
    at_hand = now + free()
    allowed = at_hand if memory is None else min(at_hand, memory)
    if now + least > allowed:
        raise InputError(
            f"{what}: needs at least {gigabytes(1.05 * (now + least))} of memory, but "
            f"{gigabytes(allowed)} is {'allowed' if allowed == memory else 'free'}{advice}"
        )
    return int((allowed - now - least) * (1 if allowed == memory else _DEFAULT_SHARE))
