"""Every tuned path that this machine can run. Without a GPU, Triton's kernels run in its interpreter."""

import warnings
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from tests.kernels.cards import OLDER_CARDS
from tokenmill.kernels.cpu.library import runnable_variants

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def _paths():
    paths = [(variant, dtype) for variant in runnable_variants() for dtype in (BF16, FP16, FP32)]
    if torch.cuda.is_available():
        paths += [("cuda", BF16), ("cuda", FP16), ("triton", FP32), ("l4", BF16), ("t4", FP16)]
    elif find_spec("triton"):
        # The interpreter multiplies bfloat16 wrongly.
        paths += [pytest.param(("interpreter", dtype), marks=pytest.mark.slow) for dtype in (FP16, FP32)]
    return paths


def _make(path, dtype):
    if path in runnable_variants():
        from tokenmill.kernels.cpu import CpuKernels

        return CpuKernels(dtype, 2, path)

    from tokenmill.kernels.triton import TritonKernels
    from tokenmill.kernels.triton.card import Card

    if path == "interpreter":
        return TritonKernels(torch.device("cpu"), dtype, Card("interpreter", 80, 16, 166_912, recent_stack=False))
    device = torch.device("cuda", 0)
    card = Card.of(device)
    if path in OLDER_CARDS:
        card = replace(card, **OLDER_CARDS[path])
    if not (card.recent_stack and card.multiplies_on_tensor_cores(dtype)):
        return TritonKernels(device, dtype, card)

    from tokenmill.kernels.cuda import CudaKernels

    return CudaKernels(device, dtype, card)


@pytest.fixture(autouse=True)
def _seeded_and_quiet():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        for category in (RuntimeWarning, DeprecationWarning):  # from the interpreter's numpy
            warnings.simplefilter("ignore", category)
        yield


@pytest.fixture(scope="module", params=_paths(), ids=lambda path: f"{path[0]}-{str(path[1])[6:]}")
def kernels(request):
    kernels = _make(*request.param)
    with kernels.active():
        yield kernels
    kernels.close()
