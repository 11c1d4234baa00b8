"""Kernel tests on awkward shapes that between them launch every GPU kernel, for `make test-sanitizer`.

None captures a graph, so torch's allocator can be switched off and every tensor has bounds of its own.
"""

import re
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels import test_adapters as adapters
from tests.kernels import test_attention_variants as variants
from tests.kernels import test_delta as delta
from tests.kernels import test_experts as experts
from tests.kernels import test_fp8_cache as fp8_cache
from tests.kernels import test_operations as operations
from tests.kernels import test_quantised as quantised
from tests.kernels.conftest import _make, _seeded_and_quiet  # noqa: F401
from tokenmill import kernels as package

SOURCES = Path(package.__file__).parent
# Each test, and the arguments that follow its kernels.
CASES = {
    "pending": (operations.test_fill_pending,),
    "rows": (operations.test_embed_and_take_rows, 331, 1030),
    "mask": (operations.test_mask, 2077),
    "norm": (operations.test_add_normalized, "layer", 7),
    "scale": (operations.test_scale_activations_and_logits, 0.37, 2.5),
    "multiply": (variants.test_multiply, range(5, 1042), True),
    "sampler": (operations.test_sampler_draws_the_references_tokens, 5003, True),
    "log-softmax": (operations.test_log_softmax, 331),
    "linear-odd": (operations.test_linear, (33, 37, "layer", True, "relu", False, False)),
    "linear-gated": (operations.test_linear, (2 * 204, 2120, "rms", True, "silu", True, False)),
    "int4-odd": (quantised.test_linear, "int4-rows-odd"),
    "int4-short-group": (quantised.test_linear, "int4-ordered-short-group"),
    "fp4": (quantised.test_linear, "fp4"),
    "fp8": (quantised.test_fp8_arithmetic, "fp8-rows"),
    "table": (quantised.test_a_tied_table_embeds_and_gives_logits, "int8-rows"),
    "adapters": (adapters.test_linear, "fused-gate-up"),
    "experts-odd": (experts.test_experts, "odd"),
    "experts-mxfp4": (experts.test_experts, "mxfp4"),
    "delta": (delta.test_steps, "odd"),
    "attention-window": (operations.test_attention_through_prefill_and_decode, "window"),
    "attention-shared": (operations.test_sequences_that_share_a_prefix, "phi"),
    "attention-images": (variants.test_prefill_with_images_and_decode, "odd-fp8"),
    "attention-long": (operations.test_a_long_step_of_prompts, 28, 4, 64, 48),
    "attention-long-fp8": (fp8_cache.test_fp8_in_a_long_step_of_prompts, torch.float8_e4m3fn, 64, 48),
}


@pytest.fixture(scope="module")
def launched():
    """Triton's kernels by their names, and CUDA's by their files'."""
    from tokenmill.kernels.cuda.nvrtc import Kernel
    from tokenmill.kernels.triton.card import Card

    names, launch_triton, launch_cuda = set(), Card.launch, Kernel.launch

    def triton(card, kernel, *arguments, **options):
        names.add(kernel.__name__)
        launch_triton(card, kernel, *arguments, **options)

    def cuda(kernel, *arguments):
        names.add(f"{Path(sys._getframe(1).f_code.co_filename).stem}.cu")
        launch_cuda(kernel, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Card, "launch", triton)
        patch.setattr(Kernel, "launch", cuda)
        yield names


@pytest.fixture(scope="module")
def kernels(launched):
    kernels = _make("cuda", torch.bfloat16)
    with kernels.active():
        yield kernels
    kernels.close()


@pytest.mark.parametrize("name", CASES)
def test_case(kernels, name):
    test, *arguments = CASES[name]
    test(kernels, *arguments)
    torch.cuda.synchronize()


def test_every_kernel_was_launched(kernels, launched):
    if kernels.card.capability != 90:
        pytest.skip("two of the CUDA kernels are for Hopper alone")
    triton = "".join(path.read_text() for path in SOURCES.glob("triton/**/*.py"))
    assert launched == {*re.findall(r"\.launch\(\s*(\w+)", triton), *(path.name for path in SOURCES.glob("cuda/*.cu"))}
