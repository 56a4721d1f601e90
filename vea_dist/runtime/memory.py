"""Free memory, cgroup limits and allocator settings."""

__lazy_modules__ = ["torch"]  # the command calls `disable_malloc_trim` before it needs torch

import ctypes
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUP_MEMBERSHIP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The file with the limit, and the key in memory.stat of the usage without the page cache.
CGROUP_V1, CGROUP_V2 = ("memory.limit_in_bytes", "total_rss"), ("memory.max", "anon")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # parameters of glibc's mallopt


def disable_malloc_trim() -> None:
    """Make glibc keep freed memory for the rest of the process. Other C libraries are unaffected.

    Otherwise each pass page-faults its activations in again, a quarter of PiT's time on a CPU.
    Only the command calls this: a library must not change its caller's allocator.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(M_MMAP_MAX, 0)


def get_free_bytes(device: torch.device, processes: int) -> int:
    """Return the bytes that this process can still allocate.

    Args:
        device: A GPU, which this process has to itself, or the CPU.
        processes: The number of processes that share the host's memory.
    """
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_iter_cgroup_free_bytes()]) // processes
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _iter_cgroup_free_bytes() -> Iterator[int]:
    """Yield the bytes left under each cgroup limit, above which Linux kills the process."""
    for line in (
        CGROUP_MEMBERSHIP_FILE.read_text().splitlines() if CGROUP_MEMBERSHIP_FILE.exists() else []
    ):
        _, controllers, group = line.split(":", 2)
        limit_file, usage_key = CGROUP_V1 if controllers else CGROUP_V2
        for ancestor in (Path(group), *Path(group).parents):
            directory = CGROUP_ROOT / controllers / str(ancestor).lstrip("/")
            with suppress(OSError, ValueError, KeyError):  # this cgroup has no limit
                stats = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                yield int((directory / limit_file).read_text()) - int(stats[usage_key])
