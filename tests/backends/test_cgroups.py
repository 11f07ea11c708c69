from pathlib import Path

import pytest

from logitd._backends import cgroups, machine

V2 = "30 24 0:26 {top} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 30 0:27 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "32 30 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 30 0:29 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
    "34 30 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
IN_V1 = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/other\n0::/\n"


def v1_files(group, memory=1000, quota=150_000):
    return {
        f"memory/{group}/memory.limit_in_bytes": memory,
        f"cpu,cpuacct/{group}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100_000,
    }


def v2_files(group, memory=1000, quota=150_000):
    return {f"{group}/memory.max": memory, f"{group}/cpu.max": f"{quota} 100000"}


TREES = {
    "v2 container": ("0::/\n", V2.format(top="/"), v2_files(".")),
    "v2 nested": ("0::/a/b\n", V2.format(top="/"), v2_files("a", 5000, 10**6) | v2_files("a/b")),
    "v2 parent": ("0::/a/b\n", V2.format(top="/"), v2_files("a") | v2_files("a/b", "max", "max")),
    "v1 parent": (IN_V1, V1.format(top="/"), v1_files("job") | v1_files("job/step", 2**63, -1)),
    "v1 container": (IN_V1, V1.format(top="/job/step"), v1_files(".")),
    "v1 nested in a container": (IN_V1, V1.format(top="/job"), v1_files("step")),
}


def write_tree(root, own, mounts, files):
    files = {Path("sys/fs/cgroup", name): f"{value}\n" for name, value in files.items()}
    for name, text in {"proc/self/cgroup": own, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("tree", TREES)
def test_the_tightest_limit_above_the_process_is_found(tmp_path, tree):
    write_tree(tmp_path, *TREES[tree])
    assert (cgroups.memory_limit(tmp_path), cgroups.cpu_limit(tmp_path)) == (1000, 1.5)


def test_no_groups_and_other_groups_set_no_limit(tmp_path):
    assert cgroups.memory_limit(tmp_path) is cgroups.cpu_limit(tmp_path) is None
    write_tree(tmp_path, "0::/a\n", V2.format(top="/"), v2_files("a", "max", "max") | v2_files("b"))
    assert cgroups.memory_limit(tmp_path) is cgroups.cpu_limit(tmp_path) is None


def test_threads_and_free_memory_follow_the_limits(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 1000)
    assert (machine.usable_cores(), machine.free_memory()) == (1, 0)
