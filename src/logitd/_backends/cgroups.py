"""The limits that Linux's control groups put on this process, in version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def memory_limit(root: Path = _ROOT) -> int | None:
    """The memory limit in bytes. Version 1's huge number for "no limit" is passed on."""
    names = ("memory.max", "memory.limit_in_bytes")
    groups = _groups("memory", root)
    return min((n for group in groups for n in _numbers(group, *names)), default=None)


def cpu_limit(root: Path = _ROOT) -> float | None:
    """The CPU quota, in cores."""
    names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    quotas = (_numbers(group, *names) for group in _groups("cpu", root))
    return min((quota[0] / quota[1] for quota in quotas if len(quota) == 2), default=None)


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits also hold."""
    own = {}
    for line in _read(root / "proc/self/cgroup").split("\n")[:-1]:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").split("\n")[:-1]:
        _, _, _, top, mount_point, *_, kind, _, options = line.split(" ")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container often has its own group mounted as the top.
            inner = own[kind].relative_to(top) if own[kind].is_relative_to(top) else PurePosixPath()
            for group in (inner, *inner.parents):
                yield root / mount_point.lstrip("/") / group


def _numbers(group: Path, *names: str) -> list[int]:
    """Reads the numbers in any of the files, less "max" and -1, which mean no limit."""
    return [int(word) for name in names for word in _read(group / name).split() if word.isdecimal()]


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
