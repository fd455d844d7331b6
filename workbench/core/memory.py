"""How much memory this process holds, and how much more it may take."""

import ctypes
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from workbench.core.errors import InputError
from workbench.core.sizes import Size, parse_size

# For cgroups 2 and 1, by controller: a group's limit, its use, and how its statistics start.
_GROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_GROUP_ROOT, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_DEFAULT_SHARE = 0.8  # of what is free: other programs grow too
_LIBRARIES = 150_000_000  # code and buffers that are loaded only once the work has begun


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.0f} MB"


def held() -> int:
    return int(psutil.Process().memory_info().rss)


def trim() -> None:
    """Give freed memory back. glibc keeps it for as long as a small block lies above it."""
    if sys.platform == "linux" and (give_back := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        give_back(0)


def free() -> int:
    """Return the least that the machine, a container, Slurm, systemd or `ulimit` leaves."""
    left, process = [psutil.virtual_memory().available], psutil.Process()
    if sys.platform == "linux":
        own = process.memory_info()
        for kind, used in (psutil.RLIMIT_AS, own.vms), (psutil.RLIMIT_DATA, own.data):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                left.append(limit - used)
        left += _room_in_groups()
    return max(min(left), 0)


def _room_in_groups() -> Iterator[int]:
    """Yield what each cgroup leaves, from our own up to the root. Cached files count as free."""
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


class Allowance:
    """The `memory` that the whole process may hold; by default, most of what is free."""

    def __init__(self, memory: Size | None = None) -> None:
        self.limit = None if memory is None else parse_size(memory, "memory")
        self._granted, self._trimmed_to = -1, 0

    def require(self, what: str, least: int, advice: str = "") -> None:
        """Refuse work that needs `least` bytes more than fit. What was granted once stays so."""
        if least <= self._granted:
            return
        trim()
        now = held()
        allowed = min(now + free(), self.limit or sys.maxsize)
        if now + least + _LIBRARIES > allowed:
            raise InputError(
                f"{what}: needs at least {gigabytes(self.asked(least))} of memory, but "
                f"{gigabytes(allowed)} is {'allowed' if allowed == self.limit else 'free'}{advice}"
            )
        self._granted = least

    def asked(self, least: int) -> int:
        """Return a limit that `require` accepts, even once it is rounded for display."""
        return round(1.06 * (held() + least + _LIBRARIES))

    def room(self, least: int, device: torch.device | None = None) -> int:
        """Return what is left beside `least` bytes of work. An accelerator has its own memory."""
        if device is not None and device.type != "cpu":
            is_known = device.type == getattr(torch.accelerator.current_accelerator(), "type", "")
            at_hand = torch.accelerator.get_memory_info(device)[0] if is_known else 0
            return max(int(_DEFAULT_SHARE * at_hand) - least, 0)
        trim()
        spare = _DEFAULT_SHARE * (free() - least)
        if self.limit is not None:
            spare = min(spare, _DEFAULT_SHARE * (self.limit - held() - least - _LIBRARIES))
        return max(int(spare), 0)

    def tidy(self) -> None:
        """`trim` once the process has grown. Taking memory again is too slow to do it each time."""
        if held() > self._trimmed_to + _LIBRARIES // 2:
            trim()
            self._trimmed_to = held()
