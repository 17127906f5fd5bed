import os

import pytest

from onnxserve.supervisor.resources import cpu_budget, memory_budget_bytes
from support.folders import write

V1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/pod/app\n", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/abc\n", V1 | {"cpu/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu,cpuacct:/\n", V1 | {"cpu/cpu.cfs_quota_us": "-1\n"}, 8),
    ],
)
def test_the_budget_is_the_smaller_of_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, expected
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": membership}).items():
        write(tmp_path / name, text)
    assert cpu_budget(tmp_path) == expected


@pytest.mark.parametrize(
    ("membership", "name"),
    [("0::/pod/app\n", "pod/memory.max"), ("4:memory:/a\n", "memory/memory.limit_in_bytes")],
)
def test_a_cgroups_memory_limit_counts(tmp_path, membership, name):
    write(tmp_path / "proc/self/cgroup", membership)
    write(tmp_path / "sys/fs/cgroup" / name, "1000000\n")
    assert memory_budget_bytes(tmp_path) == 1_000_000
