"""What Gemma 4 and Qwen3.5 ask of attention and of the operations around it, against the float32 reference.

A GPU compiles for seconds for each spec and kind of cache, so every case has several options at once.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import ints, make_batch, make_shared
from tests.kernels.comparing import REFERENCE, assert_rows_close, make_norm, moved, normal, skip_in_interpreter
from tests.kernels.experts import batch_of, random_experts
from tokenmill.kernels.operands import AttentionSpec

E4M3 = torch.float8_e4m3fn
BLOCK_SIZE, LONGEST = 16, 608
GEMMA = {"normed_values": True, "looks_ahead": True}
CASES = {
    # heads, kv heads, head size, rotated; options; the cache's dtype; whether a layer with no keys follows
    "gemma-global": ((4, 2, 512, 128), GEMMA | {"projections": "qk"}, None, True),
    "gemma-local": ((4, 2, 256, 256), GEMMA | {"window": 37}, None, False),
    "qwen3.5": ((4, 2, 128, 32), {"gated": True}, None, False),
    "odd-fp8": ((6, 2, 42, 12), GEMMA | {"gated": True, "key_scale": 0.25, "value_scale": 0.5}, E4M3, True),
}
FP8_TIES = 0.1  # a number near the middle of two codes may go either way, and a first token sees only one value


def random_specs(kernels, shape, options, is_followed):
    heads, kv_heads, size, rotated = shape
    angles = torch.rand(LONGEST, rotated // 2) * math.tau
    rotary, norms = torch.cat([angles.cos(), angles.sin()], 1), [make_norm(kernels, "rms", size) for _ in range(3)]
    spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, *norms[:2], **options)
    return [spec, replace(spec, query_norm=norms[2], key_norm=None, projections="q")][: 1 + is_followed]


class Layers:
    """Attention layers with one cache, on the tuned kernels and on the reference. The caches begin as NaN."""

    def __init__(self, kernels, case, sequences):
        shape, options, cache_dtype, is_followed = CASES[case]
        self.kernels, self.specs = kernels, random_specs(kernels, shape, options, is_followed)
        count = LONGEST // BLOCK_SIZE
        blocks = random.Random(0).sample(range(sequences * count), sequences * count)
        self.tables = [blocks[first : first + count] for first in range(0, len(blocks), count)]
        self.cache, self.reference_cache = (
            each.allocate_cache(self.specs[0], len(blocks), BLOCK_SIZE, cache_dtype) for each in (kernels, REFERENCE)
        )
        for cache in (self.cache, self.reference_cache):
            cache.keys.view(torch.uint8).fill_(0xFF), cache.values.view(torch.uint8).fill_(0xFF)

    def batch(self, runs, device, images=(), **options):
        """`runs` maps sequences to the positions that the step computes. Each image is a range of the step's tokens."""
        batch = make_batch(list(runs.values()), [self.tables[each] for each in runs], BLOCK_SIZE, device, **options)
        ahead = {token: image[-1] - token for image in images for token in image}
        return replace(batch, ahead=ints((ahead.get(token, 0) for token in range(len(batch.slots))), device))

    def attend(self, qkv, spec, batch):
        kernels = self.kernels
        norms = {name: moved(kernels, getattr(spec, name)) for name in ("query_norm", "key_norm")}
        spec = replace(spec, rotary=spec.rotary.to(kernels.device), **norms)
        return kernels.attend(moved(kernels, qkv), spec, self.cache, batch)

    def fill(self, runs):
        """A long first step, whose results are not compared."""
        spec, batch = self.specs[0], self.batch(runs, "cpu")
        qkv = normal(self.kernels, len(batch.slots), sum(spec.widths), scale=2)
        self.attend(qkv, spec, self.batch(runs, self.kernels.device))
        REFERENCE.attend(qkv, replace(spec, window=1), self.reference_cache, batch)  # only what it stores matters

    def check_step(self, runs, groups=(), **options):
        tuned, plain = (self.batch(runs, device, **options) for device in (self.kernels.device, "cpu"))
        tuned = replace(tuned, shared=make_shared(groups, tuned)) if groups else tuned
        tokens = sum(map(len, runs.values()))
        for spec in self.specs:
            qkv = normal(self.kernels, len(plain.slots), sum(spec.widths), scale=2)
            qkv[tokens:] = torch.nan
            actual, expected = self.attend(qkv, spec, tuned), REFERENCE.attend(qkv, spec, self.reference_cache, plain)
            assert_rows_close(self.kernels, actual[:tokens], expected[:tokens], at_least=FP8_TIES * self.cache.is_fp8)


@pytest.mark.parametrize("case", CASES)
def test_prefill_with_images_and_decode(kernels, case):
    """One image is longer than the window and than a tile of queries, and one ends its step."""
    skip_in_interpreter(kernels)
    layers = Layers(kernels, case, 3)
    layers.check_step({0: range(83), 1: range(1), 2: range(16)}, images=[range(3, 7), range(7, 75), range(90, 100)])
    layers.check_step({0: range(83, 84), 1: range(1, 20)}, images=[range(1, 18)], num_decoding=1, padding=3)
    layers.check_step({0: range(84, 85), 1: range(20, 21), 2: range(16, 17)}, num_decoding=3, padding=1)


@pytest.mark.parametrize("case", CASES)
def test_a_long_context_in_parts_and_as_a_shared_prefix(kernels, case):
    skip_in_interpreter(kernels)
    layers, prefix = Layers(kernels, case, 3), 288
    layers.tables[1][: prefix // BLOCK_SIZE] = layers.tables[0][: prefix // BLOCK_SIZE]
    layers.fill({0: range(530)})
    layers.check_step({0: range(530, 531)}, num_decoding=1)
    runs = {0: range(531, 532), 1: range(prefix, prefix + 1), 2: range(5)}
    layers.check_step(runs, groups=[([0, 1], prefix)], images=[range(3, 6)], num_decoding=2, padding=2)
    layers.check_step({0: range(532, 539)}, images=[range(1, 6)], padding=1)


def test_most_options_in_two_short_steps(kernels):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    layers = Layers(kernels, "odd-fp8", 1)
    layers.check_step({0: range(5)}, images=[range(1, 4)])
    layers.check_step({0: range(5, 6)}, num_decoding=1)


def test_a_layer_that_may_look_ahead_in_a_batch_with_no_images(kernels):
    skip_in_interpreter(kernels)
    layers = Layers(kernels, "gemma-local", 1)
    spec, qkv = layers.specs[0], normal(kernels, 9, sum(layers.specs[0].widths))
    actual = layers.attend(qkv, spec, replace(layers.batch({0: range(9)}, kernels.device), ahead=None))
    expected = REFERENCE.attend(qkv, spec, layers.reference_cache, layers.batch({0: range(9)}, "cpu"))
    assert_rows_close(kernels, actual, expected)


@pytest.mark.parametrize(("columns", "sigmoid"), [(range(5, 1042), False), (range(5, 1042), True), (range(7, 8), True)])
def test_multiply(kernels, columns, sigmoid):
    x, y = normal(kernels, 3, 1037), normal(kernels, 3, 1050, scale=4)
    product = moved(kernels, x)
    assert kernels.multiply(product, moved(kernels, y), columns, sigmoid=sigmoid) is product
    assert_rows_close(kernels, product, x * (y.sigmoid() if sigmoid else y)[:, columns])


@pytest.mark.parametrize(("kind", "size", "runs"), [("rms", 256, 1), ("layer", 21, 3)])
def test_norms_over_runs_and_a_factor(kernels, kind, size, runs):
    x, y = normal(kernels, 5, runs * size, mean=1), normal(kernels, 5, runs * size)
    x *= 2.0 ** torch.arange(runs).repeat_interleave(size)
    norm, residual = make_norm(kernels, kind, size), moved(kernels, y)
    expected = torch.cat([REFERENCE.normalize(run.contiguous(), norm) for run in x.split(size, dim=1)], dim=1)
    assert_rows_close(kernels, kernels.normalize(moved(kernels, x), moved(kernels, norm)), expected)
    assert kernels.add_normalized(residual, moved(kernels, x), moved(kernels, norm), factor=0.7) is residual
    assert_rows_close(kernels, residual, (y + expected) * 0.7)


@pytest.mark.parametrize("tokens", [1, 20])
def test_experts_with_scales_and_a_norm_for_the_router(kernels, tokens):
    skip_in_interpreter(kernels, unless=tokens == 1 and kernels.dtype == torch.float16)
    mixture, scales = random_experts(kernels, 8, 2, 128, 192), torch.linspace(2, 0.3, 8)
    norm, router_norm = make_norm(kernels, "rms", 128), make_norm(kernels, "rms", 128)
    router_norm.gain[::2] *= -1  # so that the experts' norm would choose others
    x = mixture.clear_tokens(kernels, tokens, router_norm)
    plain = replace(mixture.packed(REFERENCE), router_norm=router_norm, scales=scales)
    tuned = replace(mixture.packed(kernels), router_norm=moved(kernels, router_norm), scales=scales.to(kernels.device))
    actual = kernels.mix_experts(moved(kernels, x), tuned, batch_of(tokens, kernels.device), norm=moved(kernels, norm))
    assert_rows_close(kernels, actual, REFERENCE.mix_experts(x, plain, batch_of(tokens), norm=norm))
