"""How many cores and how much memory this process may really use."""

import os
from collections.abc import Iterator
from pathlib import Path

CGROUP, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _limits(cgroup: Path, membership: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in those files, of this process's control group and of each above it that sets a limit.

    A container sees its own group as the root. A systemd service or a Slurm job lies further down.
    """
    lines = [line.split(":", 2) for line in membership.read_text().splitlines()] if membership.exists() else []
    own = Path(next((path for _, controllers, path in lines if controller in controllers.split(",")), "/").lstrip("/"))
    for folder in (cgroup / controller / group for group in (own, *own.parents)):
        if (folder / names[0]).exists():
            words = " ".join((folder / name).read_text() for name in names).split()
            if words[0].isdigit():
                yield list(map(int, words))


def usable_cores(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """The fewer of the cores in the affinity mask and those in the quota of a container or a service."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [
        *_limits(cgroup, membership, "", "cpu.max"),
        *_limits(cgroup, membership, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    return min([cores, *(max(1, quota // period) for quota, period in quotas)])


def usable_memory(cgroup: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """In bytes: the less of the machine's memory and the limit of a container or a service."""
    limits = [
        *_limits(cgroup, membership, "", "memory.max"),
        *_limits(cgroup, membership, "memory", "memory.limit_in_bytes"),
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])
