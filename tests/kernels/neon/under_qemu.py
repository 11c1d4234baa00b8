"""The kernel tests on the NEON variant, from an x86 machine: `pytest tests/kernels/neon/under_qemu.py`.

It needs aarch64-linux-gnu-gcc and qemu-aarch64, and fails without them. Python stays native. Each call's tensors go
through a file to driver.c, which runs under qemu.
"""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.kernels import test_adapters, test_experts, test_quantised
from tests.kernels.quantised import random_quantised
from tests.kernels.test_attention_variants import *  # noqa: F403
from tests.kernels.test_cpu_invariance import *  # noqa: F403
from tests.kernels.test_cpu_quantised import *  # noqa: F403
from tests.kernels.test_delta import *  # noqa: F403
from tests.kernels.test_fp8_cache import *  # noqa: F403
from tests.kernels.test_operations import *  # noqa: F403
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.cpu.call import Call
from tokenmill.kernels.cpu.fields import DTYPES
from tokenmill.kernels.cpu.library import FOLDER
from tokenmill.kernels.cpu.variants import VARIANTS

del test_attention_over_a_long_context_and_many_sequences  # noqa: F821  (minutes of emulated arithmetic)

NEON = VARIANTS["neon"]
THREADS = 2


class EmulatedKernels(CpuKernels):
    def __init__(self, dtype, driver):
        super().__init__(dtype, THREADS)
        self.variant = NEON
        self._driver = driver

    def _call(self, operation, rows, **fields):
        call = Call(operation, rows, fields)
        struct = np.frombuffer(call.arguments(), dtype=np.int64).copy()
        tensors = {index: value for index, value in enumerate(call.values()) if isinstance(value, torch.Tensor)}
        pointers = {index: tensor for index, tensor in tensors.items() if tensor.data_ptr()}  # an empty one's is null
        memories = {memory.ctypes.data: memory for memory in map(_whole_storage, pointers.values())}
        file = self._driver.with_name("memory")
        offsets = {}
        with file.open("wb") as stream:
            stream.seek(struct.nbytes)
            for address, memory in memories.items():
                offsets[address] = stream.seek(-stream.tell() % 64, 1)
                stream.write(memory)
            for index, tensor in pointers.items():
                address = tensor.untyped_storage().data_ptr()
                struct[index] += offsets[address] - address
            stream.seek(0)
            stream.write(struct)
        subprocess.run(["qemu-aarch64", self._driver, file, operation, str(rows), *map(str, pointers)], check=True)
        for address, memory in memories.items():
            memory[:] = np.fromfile(file, dtype=np.uint8, count=len(memory), offset=offsets[address])


def _whole_storage(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    path = tmp_path_factory.mktemp("neon") / "driver"
    sources = [Path(__file__).with_name("driver.c"), *FOLDER.glob("*.c")]
    flags = [*NEON.flags, f"-DTHREADS={THREADS}", f"-I{FOLDER}", "-Wall", "-Wextra", "-static"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-lm", "-o", path], check=True)
    return path


@pytest.fixture(scope="module", params=DTYPES, ids=str)
def kernels(request, driver):
    return EmulatedKernels(request.param, driver)


@pytest.fixture
def cpu_kernels(kernels):
    return lambda threads: kernels


@pytest.fixture
def integer_kernels(driver):
    return EmulatedKernels(torch.float32, driver)


@pytest.mark.parametrize("name", test_quantised.CASES)
def test_quantised_linear(integer_kernels, name):
    case = test_quantised.CASES[name]
    *shape, options = case[0]
    test_quantised.check_linear(integer_kernels, random_quantised(*shape, **options), case, sizes=(1, 3, 13))


@pytest.mark.parametrize("name", ["gpt-oss", "odd", "mxfp4", "awq", "int8", "fp8-rows"])
def test_mixtures(kernels, name):
    test_experts.check_mixture(kernels, test_experts.CASES[name], sizes=(1, 29))


test_linear_with_adapters = test_adapters.test_linear
test_embedding_and_logits_with_adapters = test_adapters.test_the_embedding_and_the_logits
