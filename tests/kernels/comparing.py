"""What the tests of tuned operations share."""

from dataclasses import replace

import pytest
import torch

from tokenmill.kernels.operands import Norm
from tokenmill.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def is_interpreted(kernels):
    return kernels.device.type == "cpu" and "Triton" in kernels.description


def skip_in_interpreter(kernels, *, unless=False):
    if is_interpreted(kernels) and not unless:
        pytest.skip("Triton's interpreter is too slow for every case; a GPU runs this one")


def normal(kernels, *shape, scale=1.0, mean=0.0):
    """float32 numbers that the kernels' dtype holds exactly."""
    return (torch.randn(shape) * scale + mean).to(kernels.dtype).float()


def moved(kernels, value):
    if isinstance(value, Norm):
        return replace(value, gain=moved(kernels, value.gain), bias=moved(kernels, value.bias))
    return None if value is None else value.to(kernels.device, kernels.activation_dtype, copy=True)


def make_norm(kernels, kind, size):
    if kind is None:
        return None
    bias = normal(kernels, size, scale=0.3) if kind == "layer" else None
    return Norm(normal(kernels, size, scale=0.3, mean=1), 1e-5, bias, centered=kind == "layer")


def make_sinks(heads):
    """From one that weighs next to nothing, to one that outweighs thousands of keys."""
    return torch.linspace(-1, 9, heads)[torch.arange(heads).roll(1)]


def assert_rows_close(kernels, actual, expected, *, at_least=0):
    """Row by row, so that one wrong token among many shows."""
    assert actual.shape == expected.shape
    errors = (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=0.1)
    assert errors.max() < max(TOLERANCE[kernels.dtype], at_least)
