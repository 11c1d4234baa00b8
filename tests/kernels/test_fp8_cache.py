"""An FP8 cache on every tuned path, against the reference with the same kind of cache."""

import random

import pytest
import torch

from tests.kernels.batches import make_batch
from tests.kernels.comparing import REFERENCE, assert_rows_close, make_sinks, moved, normal, skip_in_interpreter
from tokenmill.kernels.operands import AttentionSpec

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# The scales are such that dividing by them and multiplying by their reciprocals round to the same codes.
SHAPES = {
    "llama": {"heads": 8, "kv_heads": 2, "size": 128, "block_size": 32},
    "scaled": {"heads": 3, "kv_heads": 1, "size": 64, "key_scale": 2**-6, "value_scale": 8.0},
    "saturated": {"heads": 2, "kv_heads": 2, "size": 80, "block_size": 48, "key_scale": 2**-15, "value_scale": 2**-9},
    "nineteen_to_one": {"heads": 19, "kv_heads": 1, "size": 32, "key_scale": 64.0},
    "wide": {"heads": 2, "kv_heads": 1, "size": 256},
    "narrow": {"heads": 3, "kv_heads": 3, "size": 10},
    "window": {"heads": 7, "kv_heads": 1, "size": 96, "window": 37},
    "encoder": {"heads": 2, "kv_heads": 2, "size": 32, "causal": False},
    "capped_sinks": {"heads": 6, "kv_heads": 2, "size": 64, "key_scale": 0.25, "soft_cap": 1.5, "sinks": make_sinks(6)},
}


@pytest.fixture(params=[E4M3, E5M2], ids=["e4m3", "e5m2"])
def fp8(request):
    return request.param


class Layer:
    """One attention layer, whose cache begins as NaN codes. With no rotation, every path is given the same keys."""

    def __init__(self, kernels, dtype, lengths, heads, kv_heads, size, block_size=16, rotary=None, sinks=None, **rest):
        self.kernels, self.block_size = kernels, block_size
        rotary, sinks = (None if each is None else each.to(kernels.device) for each in (rotary, sinks))
        self.spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, sinks=sinks, **rest)
        self.width = (heads + 2 * kv_heads) * size
        counts = [-(-length // block_size) for length in lengths]
        blocks = random.Random(0).sample(range(sum(counts) + 1), sum(counts))
        self.tables = [[blocks.pop() for _ in range(count)] for count in counts]
        self.cache = kernels.allocate_cache(self.spec, sum(counts) + 1, block_size, dtype)
        self.cache.keys.view(torch.uint8).fill_(0xFF), self.cache.values.view(torch.uint8).fill_(0xFF)

    def step(self, qkv, runs, **options):
        """`runs` maps sequences to the positions that the step computes."""
        tables = [self.tables[sequence] for sequence in runs]
        batch = make_batch(list(runs.values()), tables, self.block_size, self.kernels.device, **options)
        out = self.kernels.attend(moved(self.kernels, qkv), self.spec, self.cache, batch)
        return out[: sum(map(len, runs.values()))].cpu().float()


def check_steps(kernels, fp8, lengths, shape, steps, at_least=0):
    tuned, plain = (Layer(each, fp8, lengths, **shape) for each in (kernels, REFERENCE))
    for runs, options in steps:
        qkv = normal(kernels, sum(map(len, runs.values())) + options.get("padding", 0), tuned.width)
        assert_rows_close(
            kernels, tuned.step(qkv, runs, **options), plain.step(qkv, runs, **options), at_least=at_least
        )


STEPS = [
    ({0: range(131), 1: range(1), 2: range(16)}, {}),
    ({0: range(131, 132), 2: range(16, 17), 1: range(1, 64)}, {"num_decoding": 2, "padding": 3}),
    ({0: range(132, 133), 1: range(64, 65), 2: range(17, 18)}, {"num_decoding": 3, "padding": 1}),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_fp8_prefill_and_decode(kernels, fp8, shape):
    skip_in_interpreter(kernels, unless=(shape, fp8, kernels.dtype) == ("scaled", E4M3, torch.float16))
    check_steps(kernels, fp8, [140, 70, 40], SHAPES[shape], STEPS)


@pytest.mark.parametrize(("size", "block_size"), [(128, 64), (64, 48)])
def test_fp8_in_a_long_step_of_prompts(kernels, fp8, size, block_size):
    if kernels.device.type == "cpu":
        pytest.skip("only a GPU has a kernel of its own for long steps")
    shape = {"heads": 32, "kv_heads": 4, "size": size, "block_size": block_size, "key_scale": 0.25, "value_scale": 8.0}
    steps = [({0: range(901), 1: range(256)}, {}), ({0: range(901, 904), 1: range(256, 700), 2: range(640)}, {})]
    check_steps(kernels, fp8, [904, 700, 640], shape, steps)


def test_fp8_keys_are_rotated_and_then_divided_by_any_scale(kernels, fp8):
    skip_in_interpreter(kernels)
    angles = 6 * torch.rand(140, 16)
    shape = {"heads": 4, "kv_heads": 2, "size": 64, "rotary": torch.cat([angles.cos(), angles.sin()], 1)}
    # A number that lies near the middle of two codes may go either way.
    check_steps(kernels, fp8, [140, 70, 40], shape | {"key_scale": 0.013, "value_scale": 0.37}, STEPS, at_least=0.06)


def test_fp8_decode_over_a_long_context(kernels, fp8):
    skip_in_interpreter(kernels)
    steps = [({0: range(1100), 1: range(3)}, {}), ({0: range(1100, 1101), 1: range(3, 4)}, {"num_decoding": 2})]
    check_steps(kernels, fp8, [1101, 4], {"heads": 2, "kv_heads": 1, "size": 32}, steps)


def attend_to_themselves(kernels, fp8, values, **scales):
    """Each row is the one value of a sequence, so it comes back as the cache holds it."""
    count, size = values.shape
    layer = Layer(kernels, fp8, [1] * count, heads=1, kv_heads=1, size=size, **scales)
    qkv = torch.cat([torch.zeros(count, 2 * size), values], 1)
    return layer.step(qkv, dict.fromkeys(range(count), range(1)), num_decoding=count)


@pytest.mark.parametrize("scale", [1.0, 0.25])
def test_fp8_values_round_to_nearest_even_and_saturate(kernels, fp8, scale):
    """Every code, subnormal ones too; the middle between neighbours, and a little to each side; numbers too large."""
    skip_in_interpreter(kernels, unless=scale == 1 and kernels.dtype == torch.float16)
    codes = torch.arange(128, dtype=torch.uint8).view(fp8).float()
    codes, largest = codes[codes.isfinite()], torch.finfo(fp8).max
    middles = (codes[1:] + codes[:-1]) / 2
    beyond = torch.tensor([1.04 * largest, 1.13 * largest, 60_000])
    numbers = torch.cat([codes, middles, middles * (1 - 2**-7), middles * (1 + 2**-7), beyond])
    numbers = torch.nn.functional.pad(torch.cat([numbers, -numbers]), (0, -2 * len(numbers) % 128))
    values = (numbers * scale).clamp(-65_000, 65_000).to(kernels.dtype).float().view(-1, 128)
    expected = (values / scale).clamp(-largest, largest).to(fp8).float() * scale
    assert torch.equal(attend_to_themselves(kernels, fp8, values, value_scale=scale), expected)


@pytest.mark.parametrize("part", ["key", "value"])
@pytest.mark.parametrize("sign", [1, -1])
def test_fp8_keeps_nan_and_it_spoils_only_its_own_sequence(kernels, fp8, part, sign):
    skip_in_interpreter(kernels, unless=sign == 1 and kernels.dtype == torch.float16)
    layer = Layer(kernels, fp8, [20, 20], heads=2, kv_heads=1, size=32)
    qkv = normal(kernels, 20, layer.width)
    qkv[4, 70 if part == "key" else 100] = torch.tensor(torch.nan).copysign(torch.tensor(sign))
    prefill = layer.step(qkv, {0: range(10), 1: range(10)})
    assert prefill[4:10].isnan().any(1).all() and prefill[10:].isfinite().all()
    decode = layer.step(normal(kernels, 2, layer.width), dict.fromkeys((0, 1), range(10, 11)), num_decoding=2)
    assert decode.isnan().any(1).tolist() == [True, False]


def test_a_wider_cache_ignores_the_scales(kernels):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    plain, scaled = (Layer(kernels, None, [9], 2, 1, 32, key_scale=scale, value_scale=scale) for scale in (1.0, 0.003))
    qkv = normal(kernels, 9, plain.width)
    assert torch.equal(plain.step(qkv, {0: range(9)}), scaled.step(qkv, {0: range(9)}))


def test_an_fp8_cache_takes_a_byte_for_each_number(kernels, fp8):
    cache = kernels.allocate_cache(AttentionSpec(4, 2, 64, 1.0), 5, 32, fp8)
    assert cache.keys.nbytes == cache.values.nbytes == 5 * 32 * 2 * 64
