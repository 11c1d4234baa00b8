"""Mixtures of experts on every tuned path, against the float32 reference on the dequantised weights."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.comparing import assert_rows_close, is_interpreted, make_norm, moved, normal, skip_in_interpreter
from tests.kernels.experts import batch_of, random_experts
from tests.kernels.test_quantised import ROUNDED_INPUTS
from tokenmill.config.model import MAX_CHOSEN_EXPERTS, MAX_EXPERTS

GPT_OSS = {"biases": True, "activation": "clamped_swiglu"}
CASES = {
    # experts, chosen, hidden size, inner size; options; norm; where the result is added
    "mixtral": ((8, 2, 128, 192), {}, "rms", "x"),
    "qwen3": ((128, 8, 64, 32), {}, "rms", "x"),
    "a-rank": ((32, 4, 96, 24), {"renormalised": False}, "rms", None),
    "gpt-oss": ((32, 4, 96, 96), GPT_OSS, "rms", "other"),
    "odd": ((5, 3, 37, 19), {"biases": True, "activation": "gelu_tanh", "renormalised": False}, "layer", "x"),
    "one-chosen": ((5, 1, 72, 40), {"activation": "relu"}, None, None),
    "all-chosen": ((5, 5, 40, 72), {"activation": "gelu"}, None, "x"),
    "the-most": ((MAX_EXPERTS, MAX_CHOSEN_EXPERTS, 32, 16), {}, "rms", None),
    "mxfp4": ((5, 2, 160, 96), {"codes": "mxfp4", **GPT_OSS}, "rms", "x"),
    "fp4": ((8, 2, 80, 48), {"codes": {"code": "fp4", "group_size": 16}}, None, "other"),
    "awq": ((8, 2, 256, 128), {"codes": {"code": "int4", "group_size": 128, "zeros": True}}, "rms", "x"),
    "gptq": ((32, 4, 96, 64), {"codes": {"code": "int4", "group_size": 32}}, "rms", None),
    "int8": ((5, 2, 200, 72), {"codes": {"code": "int8", "group_size": 64, "zeros": True}, "biases": True}, None, "x"),
    "int8-rows": ((5, 2, 72, 136), {"codes": {"code": "int8"}}, "rms", None),
    "fp8-blocks": ((5, 2, 256, 144), {"codes": {"code": "fp8", "group_size": 128}}, "rms", "x"),
    "fp8-rows": ((8, 3, 72, 40), {"codes": {"code": "fp8"}, "biases": True}, "rms", "other"),
}
INTERPRETED_CASES = {torch.float16: ["mxfp4", "int8"], torch.float32: ["odd"]}
# The real models' matrices, but fewer of them.
LARGE_CASES = {
    "qwen3": ((16, 8, 2048, 768), {}, "rms", "x"),
    "qwen3-awq": ((16, 8, 2048, 768), {"codes": {"code": "int4", "group_size": 128, "zeros": True}}, "rms", "x"),
    "gpt-oss": ((5, 4, 2880, 2880), {"codes": "mxfp4", **GPT_OSS}, "rms", "x"),
}


def token_counts(kernels):
    if is_interpreted(kernels):
        return 2, 17
    return 1, 2, 5, 16, 17, 70, 300, *((3001,) if kernels.device.type == "cuda" else ())


def padded(kernels, rows, padding):
    return moved(kernels, torch.cat([rows, torch.full((padding, rows.shape[1]), torch.nan)]))


def check_mixture(kernels, case, sizes):
    shape, options, norm_kind, added_to = case
    mixture, norm = random_experts(kernels, *shape, **options), make_norm(kernels, norm_kind, shape[2])
    experts, x = mixture.packed(kernels), mixture.clear_tokens(kernels, max(sizes), norm)
    residual = {"x": x, "other": normal(kernels, *x.shape, scale=0.5), None: torch.zeros_like(x)}[added_to]
    expected = mixture.expected(x, norm) + residual
    for tokens, padding in [*((size, 0) for size in sizes), *((size, 3) for size in sizes if size in (1, 2, 70))]:
        rows = torch.randperm(len(x))[:tokens]
        given = padded(kernels, x[rows], padding)
        into = {"x": given, "other": padded(kernels, residual[rows], padding), None: None}[added_to]
        batch = batch_of(tokens, kernels.device, padding)
        actual = kernels.mix_experts(given, experts, batch, norm=moved(kernels, norm), residual=into)
        assert into is None or actual is into
        assert into is given or torch.equal(given[:tokens].cpu().float(), x[rows])
        assert_rows_close(kernels, actual[:tokens], expected[rows], at_least=ROUNDED_INPUTS * ("codes" in options))


@pytest.mark.parametrize("name", CASES)
def test_experts(kernels, name):
    skip_in_interpreter(kernels, unless=name in INTERPRETED_CASES.get(kernels.dtype, ()))
    check_mixture(kernels, CASES[name], token_counts(kernels))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_CASES)
def test_experts_of_real_sizes(kernels, name):
    if kernels.device.type == "cpu":
        pytest.skip("only a GPU's tiles depend on the size")
    check_mixture(kernels, LARGE_CASES[name], (1, 5, 17, 300))


@pytest.mark.parametrize("group_size", [None, 128])
def test_experts_that_multiply_in_fp8(kernels, group_size):
    if not (hasattr(kernels, "card") and kernels.card.multiplies_fp8(kernels.dtype)):
        pytest.skip("these kernels never round activations to FP8")
    codes = {"code": "fp8", "group_size": group_size, "fp8_inputs": True}
    mixture = random_experts(kernels, 8, 2, 256, 144, codes=codes)
    for tokens in (20, 600):
        x = mixture.clear_tokens(kernels, tokens)
        actual = kernels.mix_experts(moved(kernels, x), mixture.packed(kernels), batch_of(tokens, kernels.device))
        assert_rows_close(kernels, actual, mixture.expected(x), at_least=0.12)  # two roundings to 3 bits of mantissa


@pytest.mark.parametrize("renormalised", [True, False])
def test_equal_scores_go_to_the_first_and_idle_experts_add_nothing(kernels, renormalised):
    """Every token takes experts 6, 1 and 4, and the others are NaN."""
    skip_in_interpreter(kernels, unless=renormalised and kernels.dtype == torch.float16)
    mixture = random_experts(kernels, 8, 3, 48, 32, biases=True, renormalised=renormalised)
    mixture = replace(mixture, router=torch.zeros(8, 48), router_bias=torch.tensor([-2.0, -1, -3, -2, -1, -1, 0, -1]))
    for stack in (mixture.up, mixture.down, mixture.up_bias, mixture.down_bias):
        stack.view(8, -1)[[0, 2, 3, 5, 7]] = torch.nan
    experts = mixture.packed(kernels)
    for tokens in token_counts(kernels):
        x = normal(kernels, tokens, 48)
        actual = kernels.mix_experts(moved(kernels, x), experts, batch_of(tokens, kernels.device))
        assert_rows_close(kernels, actual, mixture.expected(x))


@pytest.mark.parametrize("name", ["odd", "qwen3", "mxfp4"])
def test_a_token_that_is_not_finite_fails_alone(kernels, name):
    skip_in_interpreter(kernels, unless=name == "odd" and kernels.dtype == torch.float16)
    shape, options, *_ = CASES[name]
    mixture = random_experts(kernels, *shape, **options)
    experts = mixture.packed(kernels)
    for tokens in (4,) if is_interpreted(kernels) else (4, 70):
        x, sound = mixture.clear_tokens(kernels, tokens), [0, *range(3, tokens)]
        expected = mixture.expected(x[sound])
        x[1, -1], x[2, 0] = torch.nan, torch.inf
        actual = kernels.mix_experts(moved(kernels, x), experts, batch_of(tokens, kernels.device))
        assert not actual[1:3].isfinite().any()
        assert_rows_close(kernels, actual[sound], expected, at_least=ROUNDED_INPUTS)
