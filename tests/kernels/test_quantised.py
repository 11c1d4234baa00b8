"""Matmuls on codes against the dequantised weights in float32."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import ints
from tests.kernels.comparing import (
    REFERENCE,
    assert_rows_close,
    is_interpreted,
    make_norm,
    moved,
    normal,
    skip_in_interpreter,
)
from tests.kernels.quantised import random_quantised
from tokenmill.kernels.quantised import BITS, Quantised

ROUNDED_INPUTS = 5e-4  # the CPU kernels round activations to 16-bit integers, whatever the dtype
CASES = {
    # the matrix; then norm, bias, activation, gated, residual
    "awq": ((96, 4096, "int4", 128, {"zeros": True}), None, False, None, False, True),
    "gptq-gated": ((2 * 136, 1024, "int4", 128, {}), "rms", False, "silu", True, False),
    "int4-32": ((2 * 40, 576, "int4", 32, {}), "rms", True, "gelu_tanh", True, False),
    "int4-ordered-short-group": (
        (72, 328, "int4", 64, {"zeros": True, "order": True}),
        "layer",
        True,
        "gelu",
        False,
        False,
    ),
    "int4-rows-odd": ((33, 37, "int4", None, {"zeros": True}), None, True, "relu", False, False),
    "int4-rows": ((50, 200, "int4", None, {}), None, False, None, False, False),
    "int8-32": ((2 * 24, 576, "int8", 32, {"zeros": True}), "rms", False, "silu", True, False),
    "int8-256": ((40, 1160, "int8", 256, {}), None, True, None, False, True),
    "int8-rows": ((331, 200, "int8", None, {}), "rms", False, None, False, False),
    "fp4": ((2 * 56, 1200, "fp4", 16, {}), "rms", True, "silu", True, False),
    "fp8-rows": ((2 * 331, 1096, "fp8", None, {}), "rms", False, "silu", True, False),
    "fp8-blocks": ((136, 1280, "fp8", 128, {}), None, True, None, False, True),
    "fp8-48": ((24, 240, "fp8", 48, {}), None, False, None, False, False),
}


def check_linear(kernels, weight, case, sizes, rounded=lambda x: x, at_least=ROUNDED_INPUTS):
    _, norm_kind, has_bias, activation, gated, has_residual = case
    outputs, inputs = weight.shape
    bias, norm = normal(kernels, outputs) if has_bias else None, make_norm(kernels, norm_kind, inputs)
    matrix, dense = kernels.pack(weight, bias, gated=gated), REFERENCE.pack(weight.dequantised(), bias, gated=gated)
    for tokens in sizes:
        x = normal(kernels, tokens, inputs, scale=2)
        residual = normal(kernels, tokens, outputs) if has_residual else None
        into = moved(kernels, residual)
        actual = kernels.linear(
            moved(kernels, x), matrix, norm=moved(kernels, norm), activation=activation, residual=into
        )
        x = rounded(REFERENCE.normalize(x, norm) if norm else x)
        expected = REFERENCE.linear(x, dense, activation=activation, residual=residual)
        assert_rows_close(kernels, actual if into is None else into, expected, at_least=at_least)


@pytest.mark.parametrize("name", CASES)
def test_linear(kernels, name):
    *shape, options = CASES[name][0]
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    sizes = (3,) if is_interpreted(kernels) else (1, 3, 13, 29, 200, 1100)
    check_linear(kernels, random_quantised(*shape, **options), CASES[name], sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8-rows", "fp8-blocks"])
def test_fp8_arithmetic(kernels, name):
    if not (hasattr(kernels, "card") and kernels.card.multiplies_fp8(kernels.dtype)):
        pytest.skip("these kernels never round activations to FP8")

    def rounded(x):
        scales = x.abs().amax(dim=1, keepdim=True) / 448
        return (x * (1 / scales)).to(torch.float8_e4m3fn).float() * scales

    weight = random_quantised(*CASES[name][0][:-1], fp8_inputs=True)
    check_linear(kernels, weight, CASES[name], (29, 200, 1100), rounded, at_least=0.01)


@pytest.mark.parametrize("name", ["int8-32", "int8-rows", "awq", "fp4", "fp8-blocks"])
def test_a_tied_table_embeds_and_gives_logits(kernels, name):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16 and name in ("int8-32", "fp4"))
    *shape, options = CASES[name][0]
    weight = random_quantised(*shape, **options)
    matrix, dense, ids = kernels.pack(weight), weight.dequantised(), [len(weight.codes) - 1, 0, 9, 9]
    assert matrix.data.nbytes < 2 * weight.codes.numel() * BITS[weight.code] // 8  # padding aside, the codes alone
    assert_rows_close(kernels, kernels.embed(matrix, ints(ids, kernels.device)), dense[ids])
    for tokens in (2, 20):
        x = normal(kernels, tokens, weight.shape[1])
        logits = kernels.logits(moved(kernels, x), matrix)
        assert logits.dtype == torch.float32
        assert_rows_close(kernels, logits, x @ dense.T, at_least=ROUNDED_INPUTS)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_unpacks_what_it_packed(name):
    *shape, options = CASES[name][0]
    weight = random_quantised(*shape, **options)
    torch.testing.assert_close(REFERENCE.linear(torch.eye(shape[1]), REFERENCE.pack(weight)).T, weight.dequantised())


def test_the_meaning_of_codes():
    codes, scales = torch.tensor([[0, 7, 9, 15]], dtype=torch.uint8), torch.tensor([[2.0]])
    weight = Quantised("int4", codes, scales, 4)
    assert weight.dequantised().tolist() == [[-16, -2, 2, 14]]
    assert replace(weight, code="fp4").dequantised().tolist() == [[0, 12, -1, -12]]
    assert replace(weight, zeros=codes[:, 1:2], order=ints([1, 2, 3, 0])).dequantised().tolist() == [[16, -14, 0, 4]]
