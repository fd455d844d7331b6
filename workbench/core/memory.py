"""How much memory this process holds, and how much more it may take."""

import ctypes
import sys
from pathlib import Path

import psutil

from workbench.core.errors import InputError, check_count

# A container's limit, its use, and the line of its statistics for cached files that it can drop.
_GROUPS = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        *(f"memory/memory.{n}" for n in ("limit_in_bytes", "usage_in_bytes", "stat")),
        "total_inactive_file",
    ),
)
_GROUP_ROOT = Path("/sys/fs/cgroup")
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
    """The least of what the machine, the container and `ulimit` leave."""
    left, process = [psutil.virtual_memory().available], psutil.Process()
    if sys.platform == "linux":
        own = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - used)
    for *files, cached in _GROUPS:
        if (_GROUP_ROOT / files[0]).exists():
            most, use, statistics = ((_GROUP_ROOT / file).read_text().split() for file in files)
            droppable = dict(zip(statistics[::2], statistics[1::2], strict=True)).get(cached, 0)
            if most != ["max"]:
                left.append(int(most[0]) - int(use[0]) + int(droppable))
    return max(min(left), 0)


def spare(what: str, least: int, memory: int | None, advice: str = "") -> int:
    """What is left of `memory`, the process's whole allowance, once it takes `least` more."""
    if memory is not None:
        check_count("memory", memory)
    trim()
    now = held()
    at_hand = now + free()
    allowed = min(at_hand, memory or at_hand)
    if now + least > allowed:
        raise InputError(
            f"{what}: needs at least {gigabytes(1.05 * (now + least))} of memory, but "
            f"{gigabytes(allowed)} is {'allowed' if allowed == memory else 'free'}{advice}"
        )
    return int((allowed - now - least) * (1 if allowed == memory else _DEFAULT_SHARE))
