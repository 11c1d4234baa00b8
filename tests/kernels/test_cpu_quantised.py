"""What only the C kernels do with codes: their packing from any strides, and their sums in 32-bit integers."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import ints
from tests.kernels.quantised import random_quantised
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.cpu.library import runnable_variants
from tokenmill.kernels.quantised import BITS, Quantised


@pytest.fixture(params=runnable_variants())
def integer_kernels(request):
    return CpuKernels(torch.bfloat16, 2, request.param)


@pytest.mark.parametrize("code", BITS)
def test_transposed_tensors_give_the_same_rows(integer_kernels, code):
    weight = random_quantised(45, 75, code, 32, zeros=code.startswith("int"), order=True)
    tensors = {name: getattr(weight, name) for name in ("codes", "scales", "zeros")}
    transposed = replace(weight, **{name: each.T.contiguous().T for name, each in tensors.items() if each is not None})
    rows = integer_kernels.embed(integer_kernels.pack(transposed), ints(range(45)))
    assert torch.equal(rows, weight.dequantised())


@pytest.mark.parametrize(("code", "zero"), [(255, 0), (0, 255)])
def test_the_largest_sum_does_not_overflow(integer_kernels, code, zero):
    codes, zeros = torch.full((3, 256), code, dtype=torch.uint8), torch.full((3, 1), zero, dtype=torch.uint8)
    weight = Quantised("int8", codes, torch.ones(3, 1), 256, zeros)
    x = torch.tensor([[1.0], [-3e20], [7e-20]]).repeat(1, 256)
    product = integer_kernels.linear(x, integer_kernels.pack(weight))
    torch.testing.assert_close(product, x @ weight.dequantised().T, rtol=1e-5, atol=0)
