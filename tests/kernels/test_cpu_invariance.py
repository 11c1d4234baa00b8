"""A token's result is the same, bit for bit, whatever shares its step and however many threads run it."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from tests.kernels.batches import ints, make_batch
from tests.kernels.comparing import REFERENCE, make_sinks, normal
from tests.kernels.delta import Layer, random_delta, random_inputs
from tests.kernels.experts import batch_of, random_experts
from tests.kernels.quantised import make_routing, random_factors, random_quantised
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.cpu.fields import DTYPES
from tokenmill.kernels.cpu.kernels import ROWS_AT_ONCE
from tokenmill.kernels.cpu.library import runnable_variants
from tokenmill.kernels.operands import Adapters, AttentionSpec, Norm

EVERY_HEIGHT = [height * (height + 1) // 2 for height in range(15)]  # cuts that give pieces of 1 to 14 rows
WEIGHTS = {
    "floats": lambda outputs, inputs: torch.randn(outputs, inputs) / 10,
    "int4": partial(random_quantised, code="int4", group_size=32, zeros=True, order=True),
    "int8": partial(random_quantised, code="int8"),
    "fp4": partial(random_quantised, code="fp4", group_size=16),
    "fp8": partial(random_quantised, code="fp8", group_size=64),
}


@pytest.fixture(params=[(variant, dtype) for variant in runnable_variants() for dtype in DTYPES], ids=str)
def cpu_kernels(request):
    """Makes kernels with a given number of threads."""
    variant, dtype = request.param
    torch.manual_seed(0)
    return partial(CpuKernels, dtype, variant=variant)


def same_bits(a, b):
    return bool(a.isfinite().all()) and torch.equal(a.view(torch.int32), b.view(torch.int32))


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu", False)])
def test_linear_ignores_the_other_rows(cpu_kernels, activation, gated, kind):
    outputs, inputs, rows = 150, 101, ROWS_AT_ONCE + 9
    weight, bias = WEIGHTS[kind](outputs, inputs), torch.randn(outputs)
    norm = Norm(torch.randn(inputs), 1e-5, torch.randn(inputs), centered=True)
    x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs // 2 if gated else outputs)

    def in_pieces(kernels, cuts):
        matrix, out = kernels.pack(weight, bias, gated=gated), residual.clone()
        for first, end in pairwise(cuts):
            kernels.linear(x[first:end], matrix, norm=norm, activation=activation, residual=out[first:end])
        return out

    assert same_bits(in_pieces(cpu_kernels(1), [0, rows]), in_pieces(cpu_kernels(3), [*EVERY_HEIGHT, rows]))


@pytest.mark.parametrize("kind", WEIGHTS)
def test_nan_and_infinity_stay_in_their_rows(cpu_kernels, kind):
    kernels, x = cpu_kernels(2), torch.randn(6, 101)
    matrix = kernels.pack(WEIGHTS[kind](40, 101))
    clean = kernels.linear(x, matrix)
    x[1, 100], x[2, 7], x[4] = torch.nan, -torch.inf, 0
    out = kernels.linear(x, matrix)
    assert out[1].isnan().all()
    assert not out[2].isfinite().any()
    assert not out[4].any()
    assert same_bits(out[[0, 3, 5]], clean[[0, 3, 5]])


@pytest.mark.parametrize(
    "codes", [None, "mxfp4", {"code": "int4", "group_size": 32, "zeros": True}, {"code": "fp8"}], ids=str
)
def test_experts_ignore_the_other_tokens(cpu_kernels, codes):
    """The whole takes two rounds, in which one expert is chosen so often that its tokens are split into groups."""
    kernels, count, num_chosen, hidden = cpu_kernels(1), 5, 3, 45
    rows = count * ROWS_AT_ONCE // num_chosen + 90
    mixture = random_experts(kernels, count, num_chosen, hidden, 53, codes=codes, biases=True, renormalised=False)
    mixture.router_bias[2] = 5
    x, norm = torch.randn(rows, hidden), Norm(torch.randn(hidden), 1e-5)

    def in_pieces(kernels, cuts):
        experts, out = mixture.packed(kernels), x.clone()
        for first, end in pairwise(cuts):
            kernels.mix_experts(out[first:end], experts, batch_of(end - first), norm=norm, residual=out[first:end])
        return out

    assert same_bits(in_pieces(kernels, [0, rows]), in_pieces(cpu_kernels(3), [*EVERY_HEIGHT, 250, rows]))


@pytest.mark.parametrize("kind", ["floats", "int4"])
def test_a_token_ignores_the_adapters_of_others(cpu_kernels, kind):
    parts, inputs, rows, num_slots = (70, 9, 21), 101, ROWS_AT_ONCE + 9, 3
    weight, bias = WEIGHTS[kind](sum(parts), inputs), torch.randn(sum(parts))
    x, norm = torch.randn(rows, inputs), Norm(torch.randn(inputs), 1e-5)
    contents = [[random_factors(part, inputs, rank, dora=rank > 8) for part in parts] for rank in (5, 20)]
    token_slots = torch.randint(-1, num_slots, [rows])  # the last slot stays empty

    def in_pieces(kernels, cuts):
        matrix, results = kernels.pack(weight, bias), []
        slots = kernels.allocate_adapters(matrix, parts, num_slots, 20)
        for slot, factors in enumerate(contents):
            kernels.fill_slot(slots, slot, factors)
        for first, end in pairwise(cuts):
            adapters = Adapters(slots, make_routing(token_slots[first:end].tolist(), num_slots, "cpu"))
            results.append(kernels.linear(x[first:end], matrix, norm=norm, adapters=adapters))
        return torch.cat(results)

    kernels = cpu_kernels(1)
    whole, plain = in_pieces(kernels, [0, rows]), kernels.linear(x, kernels.pack(weight, bias), norm=norm)
    assert same_bits(whole, in_pieces(cpu_kernels(3), [*EVERY_HEIGHT, rows]))
    assert (whole == plain).all(dim=1).tolist() == [slot in (-1, num_slots - 1) for slot in token_slots.tolist()]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window"),
    [(6, 2, 32, None), (1, 1, 18, None), (7, 1, 16, 21), (2, 2, 8, 70), (3, 1, 21, 1), (2, 1, 35, 2)],
)
def test_attention_ignores_chunks_blocks_and_neighbours(cpu_kernels, heads, kv_heads, size, window):
    length = 150
    angles, norm = torch.randn(length, 3), Norm(torch.randn(size), 1e-6)
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, norm, norm, window)
    qkv = torch.randn(length, (heads + 2 * kv_heads) * size)

    def in_chunks(kernels, cuts, block_size, neighbour):
        """Each step also has `neighbour` new tokens of another sequence, ahead of ours."""
        count = -(-length // block_size)
        blocks = random.Random(0).sample(range(2 * count), 2 * count)
        cache = kernels.allocate_cache(spec, 2 * count, block_size)
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
        results = []
        for step, (first, end) in enumerate(pairwise(cuts)):
            runs = [range(step * neighbour, (step + 1) * neighbour), range(first, end)]
            batch = make_batch(runs, [blocks[:count], blocks[count:]], block_size, "cpu")
            rows = torch.cat([torch.randn(neighbour, qkv.shape[1]), qkv[first:end]])
            results.append(kernels.attend(rows, spec, cache, batch)[neighbour:])
        return torch.cat(results)

    whole = in_chunks(cpu_kernels(1), [0, length], 16, 0)
    assert same_bits(whole, in_chunks(cpu_kernels(3), [0, 1, 2, 15, 63, 64, 65, 70, 131, 132, 149, length], 48, 5))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "options", "cache_dtype"),
    [
        (3, 1, 24, {}, None),
        (5, 1, 37, {"window": 77}, None),
        (7, 1, 8, {"window": 530}, torch.float8_e4m3fn),
        (2, 2, 16, {"window": 40}, torch.float8_e5m2),
        (4, 2, 8, {"window": 530, "soft_cap": 12.0, "sinks": make_sinks(4) + 8}, None),
    ],
)
def test_attention_ignores_how_a_long_context_is_shared_out(cpu_kernels, heads, kv_heads, size, options, cache_dtype):
    """One thread takes all of a query's segments in turn, and in a small step several threads take one each."""
    length, block_size = 1100, 16
    spec = AttentionSpec(heads, kv_heads, size, size**-0.5, key_scale=0.25, value_scale=2, **options)
    kernels = cpu_kernels(1)
    has_dot_product = kernels.variant.name == "avx512_bf16" and (cache_dtype or kernels.dtype) == torch.bfloat16
    if has_dot_product:  # it rounds queries and weights to 8 bits; powers of two at least keep the queries exact
        spec = replace(spec, scale=0.25, soft_cap=spec.soft_cap and 16.0)
    qkv = normal(kernels, length, (heads + 2 * kv_heads) * size, scale=3)  # the top of the scores then often moves
    blocks = random.Random(0).sample(range(70), 70)

    def in_chunks(kernels, cuts):
        cache = kernels.allocate_cache(spec, len(blocks), block_size, cache_dtype)
        cache.keys.view(torch.uint8).fill_(0xFF), cache.values.view(torch.uint8).fill_(0xFF)  # NaN in every type
        batches = [make_batch([range(*chunk)], [blocks], block_size, "cpu") for chunk in pairwise(cuts)]
        return torch.cat([kernels.attend(qkv[batch.positions], spec, cache, batch) for batch in batches])

    cuts = [0, 505, 511, 512, 513, 520, 1020, 1030, 1041, 1042, 1099, length]
    whole = in_chunks(kernels, [0, length])
    assert same_bits(whole, in_chunks(cpu_kernels(3), cuts))
    tolerance = 2**-8 * qkv.abs().max().item() if has_dot_product else 1e-3
    assert torch.allclose(whole, in_chunks(REFERENCE, [0, length]), atol=tolerance)


def test_attention_to_images_ignores_chunks(cpu_kernels):
    """Cuts lie between images. The second layer has only queries."""
    length, size, images = 100, 18, [range(2, 9), range(20, 85)]
    norm, ahead = Norm(torch.randn(size), 1e-6), torch.zeros(length, dtype=torch.int32)
    for image in images:
        ahead[image] = ints(reversed(range(len(image))))
    options = {"normed_values": True, "projections": "qk", "gated": True, "window": 30, "looks_ahead": True}
    spec = AttentionSpec(6, 2, size, size**-0.5, None, norm, norm, **options)
    layers = [(each, torch.randn(length, sum(each.widths))) for each in (spec, replace(spec, projections="q"))]

    def in_chunks(kernels, cuts):
        cache, results = kernels.allocate_cache(spec, 7, 16), []
        for first, end in pairwise(cuts):
            batch = replace(make_batch([range(first, end)], [range(7)], 16, "cpu"), ahead=ahead[first:end])
            results.append(
                torch.cat([kernels.attend(x[first:end].clone(), each, cache, batch) for each, x in layers], 1)
            )
        return torch.cat(results)

    assert same_bits(in_chunks(cpu_kernels(1), [0, length]), in_chunks(cpu_kernels(3), [0, 1, 9, 20, 86, 87, length]))


@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (1, 3, 21, 43, 3)])
def test_the_delta_rule_ignores_chunks_snapshots_and_neighbours(cpu_kernels, shape):
    kernels, length = cpu_kernels(1), 70
    spec = random_delta(kernels, *shape)
    inputs, one, other = random_inputs(kernels, spec, length), Layer(kernels, spec, 1), Layer(cpu_kernels(3), spec, 3)
    whole, pieces = one.step(inputs, [(range(length), -1, {length - 1: 0})]), []
    for first, end in pairwise([0, 1, 2, 4, 21, 22, 57, length]):
        ours = (range(first, end), 0 if first else -1, {(first + end) // 2: 1, end - 1: 0})
        pieces.append(other.step(inputs, [(range(5), -1, {4: 2}), ours], padding=2)[5:])
    assert same_bits(whole, torch.cat(pieces))
    assert all(same_bits(a[0], b[0]) for a, b in zip(one.states, other.states, strict=True))
