"""What this process may use of the machine, inside a container too."""

import math
import os
from pathlib import Path


def _cgroup_numbers(name: str) -> list[int]:
    """Empty if there is no such control group file, or it sets no limit."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []


def usable_cores() -> int:
    """Physical cores: the kernels keep a core's multipliers busy with one thread."""
    import psutil

    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def free_memory() -> int:
    import psutil

    free: int = psutil.virtual_memory().available
    if limit := _cgroup_numbers("memory.max"):
        # The group's own count includes file pages, which the kernel would give back.
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    return max(free, 0)
