import os

import pytest

from rl_cluster.cores import usable_cores
from rl_cluster.job_loading import make_job


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path) == cores


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_the_default_worker_count_follows_taskset():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert make_job({"env": "CartPole-v1"}).workers == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("limited", ["work.slice", "work.slice/train.service"])
def test_the_quota_of_a_service_or_of_its_slice_counts_too(tmp_path, monkeypatch, limited):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    (tmp_path / "work.slice/train.service").mkdir(parents=True)
    (tmp_path / limited / "cpu.max").write_text("300000 100000\n")
    (tmp_path / "membership").write_text("0::/work.slice/train.service\n")
    assert usable_cores(tmp_path, tmp_path / "membership") == 3
