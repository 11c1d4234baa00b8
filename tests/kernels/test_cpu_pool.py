"""The kernels as a guest in somebody's process: threads, memory, forks and floating-point modes."""

import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tokenmill.errors import CapacityError, DeviceError
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.cpu.library import runnable_variants
from tokenmill.kernels.operands import AttentionSpec

pytestmark = pytest.mark.skipif(not runnable_variants(), reason="the C kernels were not built")
needs_proc = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="reads Linux's /proc")


def multiplies(kernels, times=1):
    """Whether a product that every thread has a share of comes out right, each time."""
    identity = kernels.pack(torch.eye(160))
    rows = (torch.randn(13, 160) for _ in range(times))
    return all(kernels.linear(x, identity).tolist() == x.tolist() for x in rows)


def thread_ids():
    return {task.name for task in Path("/proc/self/task").iterdir()}


def with_workers(threads):
    before = thread_ids()
    return CpuKernels(torch.float32, threads), thread_ids() - before


def state_of(thread_id):
    return Path(f"/proc/self/task/{thread_id}/stat").read_text().rpartition(")")[2].split()[0]


def soon(condition):
    deadline = time.monotonic() + 5
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@needs_proc
def test_idle_threads_sleep_and_wake():
    kernels, workers = with_workers(3)
    assert len(workers) == 2
    for _ in range(2):
        assert multiplies(kernels)
        assert soon(lambda: {state_of(worker) for worker in workers} == {"S"})


@needs_proc
def test_closing_ends_the_threads():
    kernels, workers = with_workers(3)
    kernels.close(), kernels.close()
    assert soon(lambda: not workers & thread_ids())
    with pytest.raises(DeviceError, match="closed"):
        multiplies(kernels)


@needs_proc
def test_dropping_the_kernels_ends_the_threads():
    kernels, workers = with_workers(3)
    del kernels
    assert workers and soon(lambda: not workers & thread_ids())


def test_more_threads_than_cores():
    assert multiplies(CpuKernels(torch.float32, 4 * os.cpu_count()), times=200)


def test_python_threads_may_share_kernels_or_have_their_own():
    shared, other = CpuKernels(torch.float32, 2), CpuKernels(torch.float32, 2)
    with ThreadPoolExecutor(3) as executor:
        assert all(executor.map(multiplies, [shared, shared, other], [100] * 3))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_child_of_a_fork_works_alone():
    kernels, x = CpuKernels(torch.float32, 3), torch.randn(13, 160)
    identity = kernels.pack(torch.eye(160))
    child = os.fork()
    if child == 0:
        status = 1
        try:
            right = kernels.linear(x, identity).tolist() == x.tolist()
            kernels.close()
            status = 0 if right else 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert multiplies(kernels)


@pytest.mark.skipif(not torch.backends.openmp.is_available() or torch.get_num_threads() < 2, reason="needs OpenMP")
def test_torch_takes_one_thread_between_kernels_and_nowhere_else():
    kernels, usual = CpuKernels(torch.float32, 2), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt), ThreadPoolExecutor(1) as other, kernels.between_kernels():
        assert (torch.get_num_threads(), other.submit(torch.get_num_threads).result()) == (1, usual)
        raise KeyboardInterrupt
    assert torch.get_num_threads() == usual


def test_the_callers_floating_point_mode_is_restored():
    assert multiplies(CpuKernels(torch.float32, 2))
    smallest_normal = torch.finfo(torch.float64).tiny
    assert smallest_normal / 2 > 0


@needs_proc
def test_memory_follows_use():
    kernels, spec, megabyte = CpuKernels(torch.bfloat16, 2), AttentionSpec(8, 8, 128, 1.0), 2**20
    gc.collect()
    before = resident_bytes()
    cache = kernels.allocate_cache(spec, 8192, 16)  # 512 MB
    assert resident_bytes() - before < 16 * megabyte
    cache.keys[:2048].zero_()
    assert 48 * megabyte < resident_bytes() - before < 96 * megabyte
    del cache
    assert resident_bytes() - before < 16 * megabyte


def test_a_cache_that_the_system_refuses():
    with pytest.raises(CapacityError, match="max_model_len"):
        CpuKernels(torch.float32, 1).allocate_cache(AttentionSpec(8, 8, 128, 1.0), 2**44, 16)
