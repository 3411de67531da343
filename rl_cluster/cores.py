"""How many cores and how much memory this process may really use."""

import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = CGROUP) -> int:
    """The fewer of the cores in the affinity mask and those in the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdigit():
                cores = min(cores, max(1, int(quota) // int(period)))
    return cores


def usable_memory(cgroup: Path = CGROUP) -> int:
    """In bytes: the less of the machine's memory and the container's limit."""
    limits = [cgroup / name for name in ("memory.max", "memory/memory.limit_in_bytes") if (cgroup / name).exists()]
    given = [int(text) for limit in limits if (text := limit.read_text().strip()).isdigit()]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *given])
