"""What this process may use of the machine, inside a container too."""

import math
import os

from logitd._backends import cgroups


def usable_cores() -> int:
    """Counts usable physical cores, as one thread keeps a core's multipliers busy."""
    import psutil

    cores: int = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    if quota := cgroups.cpu_limit():
        cores = min(cores, math.ceil(quota))
    return cores


def free_memory() -> int:
    import psutil

    free: int = psutil.virtual_memory().available
    if limit := cgroups.memory_limit():
        # The group's own count includes file pages, which the kernel would give back.
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)
