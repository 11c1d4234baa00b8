import os

import pytest

from tests.config.folders import refused
from tokenmill.config import host

GIB = 2**30
MEMINFO = {"proc/meminfo": f"MemTotal: {64 * 2**20} kB\nMemAvailable:   {32 * 2**20} kB\n"}
V1 = {"proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n"}
V2 = {"proc/self/cgroup": "0::/pod/app\n"}
HYPERTHREADS = {
    f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes up a machine with eight CPUs from its files and environment."""
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)

    def make(files, environment=None):
        monkeypatch.setattr(os, "environ", environment or {})
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))

    return make


@pytest.mark.parametrize(
    ("files", "environment", "cores"),
    [
        ({}, {}, 8),
        (HYPERTHREADS, {}, 4),
        (V2 | {"sys/fs/cgroup/pod/app/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, {}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, {}, 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": 300000, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}, {}, 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": -1, "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000}, {}, 8),
        (HYPERTHREADS, {"OMP_NUM_THREADS": "6,1"}, 6),
        (V2 | {"sys/fs/cgroup/cpu.max": "200000 100000"}, {"OMP_NUM_THREADS": "64"}, 2),
        ({}, {"OMP_NUM_THREADS": "2", "TOKENMILL_NUM_THREADS": "12"}, 12),
    ],
)
def test_usable_cores(machine, files, environment, cores):
    machine(files, environment)
    assert host.usable_cores() == cores


@pytest.mark.parametrize(
    ("groups", "files", "gibibytes"),
    [
        ({}, {}, 32),
        (V2, {"memory.max": "max", "memory.current": GIB}, 32),
        (V2, {"pod/memory.max": 8 * GIB, "pod/memory.current": 7 * GIB, "pod/memory.stat": f"inactive_file {GIB}"}, 2),
        (
            V2,
            {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": f"shmem {GIB}\nactive_file {3 * GIB}"},
            3,
        ),
        (V2, {"memory.max": GIB, "memory.current": 2 * GIB}, 0),
        (V1, {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/memory.usage_in_bytes": GIB}, 32),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 4 * GIB,
                "memory/memory.usage_in_bytes": 3 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
            },
            3,
        ),
    ],
)
def test_available_memory(machine, groups, files, gibibytes):
    machine(MEMINFO | groups | {f"sys/fs/cgroup/{name}": content for name, content in files.items()})
    assert host.available_memory_bytes() == gibibytes * GIB


@pytest.mark.parametrize(
    ("files", "environment", "visible"),
    [
        (["dev/nvidia3"], {}, True),
        (["dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, True),
        (["dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": ""}, False),
        (["dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": "-1"}, False),
        (["dev/nvidia0"], {"NVIDIA_VISIBLE_DEVICES": "none"}, False),
        (["dev/nvidiactl", "proc/driver/nvidia/version"], {"NVIDIA_VISIBLE_DEVICES": "all"}, False),
        (["dev/dxg"], {}, False),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], {}, True),
    ],
)
def test_nvidia_card_visible(machine, files, environment, visible):
    machine(dict.fromkeys(files, ""), environment)
    assert host.nvidia_card_visible() == visible


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({}, None),
        ({"VLLM_CPU_KVCACHE_SPACE": "0"}, None),
        ({"VLLM_CPU_KVCACHE_SPACE": "4"}, 4 * GIB),
        ({"VLLM_CPU_KVCACHE_SPACE": "4", "TOKENMILL_CPU_KVCACHE_SPACE": "0.5"}, GIB // 2),
    ],
)
def test_cpu_cache_setting(machine, environment, size):
    machine({}, environment)
    assert host.cpu_cache_bytes_setting() == size


def test_bad_settings_are_refused_by_name(machine):
    machine({}, {"VLLM_CPU_KVCACHE_SPACE": "4GB", "TOKENMILL_NUM_THREADS": "0"})
    with refused("CPU_KVCACHE_SPACE"):
        host.cpu_cache_bytes_setting()
    with refused("NUM_THREADS"):
        host.usable_cores()
