"""The sanitizers see a kernel go one number too far, in each kind of memory. Only address.py can run this."""

import os

import pytest
import torch

from tokenmill.kernels.cpu import CpuKernels, memory
from tokenmill.kernels.cpu.library import runnable_variants
from tokenmill.kernels.cpu.recorder import recording_on

SIZE = 64
MEMORIES = {
    "torch": lambda kernels: torch.zeros(SIZE),
    "cache": lambda kernels: memory.reserve_tensor(torch.float32, SIZE),
    "matrix": lambda kernels: kernels.pack(torch.zeros(SIZE, SIZE)).data,
    "recording": lambda kernels: recording_on(kernels._pool).empty(SIZE),
}


def report_of(variant, part, capfd):
    """Of a recorded step in a fork, since a fault ends its process. Empty if there was none."""
    if (child := os.fork()) == 0:
        try:
            torch.set_num_threads(1)
            kernels = CpuKernels(torch.float32, 1, variant)
            kernels.recorder().run("key", 1, lambda: part(kernels))
            os._exit(0)
        finally:
            os._exit(2)
    status, report = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), capfd.readouterr().err
    assert status == bool(report)
    return report


@pytest.mark.parametrize("variant", runnable_variants())
@pytest.mark.parametrize("kind", MEMORIES)
def test_an_overrun_is_seen(variant, kind, capfd):
    def scale(kernels, beyond):
        x = MEMORIES[kind](kernels)
        kernels._call("scale", 1, x=x, factor=2.0, soft_cap=0.0, size=x.numel() + beyond)

    assert report_of(variant, lambda kernels: scale(kernels, 0), capfd) == ""
    report = report_of(variant, lambda kernels: scale(kernels, 1), capfd)
    assert "AddressSanitizer" in report and "scale_row" in report


def test_a_whole_vector_that_lies_partly_outside_is_seen(capfd):
    def scale(kernels):
        kernels._call("scale", 1, x=torch.zeros(SIZE - 1), factor=2.0, soft_cap=0.0, size=SIZE)

    assert all("AddressSanitizer" in report_of(variant, scale, capfd) for variant in runnable_variants())


def test_undefined_behaviour_is_seen(capfd):
    def fill(kernels):
        misaligned = torch.zeros(8, dtype=torch.uint8)[1:]
        kernels._call("fill_pending", 1, token_ids=misaligned, drawn=misaligned, num_drawn=0)

    assert "misaligned address" in report_of("baseline", fill, capfd)
