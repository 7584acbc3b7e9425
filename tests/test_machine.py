"""The files are laid out as Linux documents them for each version of control groups."""

import os
from types import SimpleNamespace

import psutil
import pytest
from models import DENSE

import lowering
from lowering import machine


@pytest.fixture
def container(tmp_path, monkeypatch):
    """(this process's groups, the files under the groups' root), on 16 cores with 64 GB free."""

    def enter(memberships, files):
        (tmp_path / "memberships").write_text(memberships)
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(machine, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 << 30))
    return enter


V1_CPU = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("memberships", "files", "threads"),
    [
        ("", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "9000000 100000"}, 16),
        ("0::/pod/app", {"pod/cpu.max": "150000 50000", "pod/app/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1f\n0::/", V1_CPU | {"cpu/cpu.cfs_quota_us": 200000}, 2),
        ("3:cpu,cpuacct:/", V1_CPU | {"cpu/cpu.cfs_quota_us": -1}, 16),
    ],
)
def test_threads_follow_a_quota(container, memberships, files, threads):
    container(memberships, files)
    assert machine.thread_count() == threads
    assert machine.thread_count(20) == 20


@pytest.mark.parametrize(
    ("memberships", "files", "available"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, 64 << 30),
        (
            "0::/a/b",
            {
                "a/memory.max": 1000,
                "a/memory.current": 900,
                "a/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
            },
            400,
        ),
        (
            "4:memory:/docker/1f",
            {
                "memory/memory.limit_in_bytes": 1000,
                "memory/memory.usage_in_bytes": 900,
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50",
            },
            150,
        ),
    ],
)
def test_available_memory_follows_a_quota(container, memberships, files, available):
    container(memberships, files)
    assert machine.available_memory() == available


def test_sessions_and_trainers_heed_the_quotas(container, exported):
    folder = exported(DENSE)
    container("0::/", {"cpu.max": "100000 100000", "memory.max": 1000, "memory.current": 0})
    options = lowering.Session(folder).engine.inference.get_session_options()
    assert options.intra_op_num_threads == lowering.session_options().intra_op_num_threads == 1
    with pytest.raises(lowering.LoweringError, match="without our kernels"):
        lowering.Session(folder, kernels=False)
    with pytest.raises(lowering.LoweringError, match="training needs"):
        lowering.Trainer(DENSE, random_weights=0)
