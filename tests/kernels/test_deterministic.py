"""On a deterministic card, a token's result has the same bits whatever else is in its step."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from tests.kernels.batches import make_batch
from tests.kernels.comparing import (
    REFERENCE,
    assert_rows_close,
    is_interpreted,
    make_norm,
    moved,
    normal,
    skip_in_interpreter,
)
from tests.kernels.experts import batch_of, random_experts
from tests.kernels.quantised import make_routing, random_factors, random_quantised
from tokenmill.kernels.operands import Adapters, AttentionSpec


@pytest.fixture
def kernels(kernels):
    if not hasattr(kernels, "card"):
        pytest.skip("test_cpu_invariance.py covers the C kernels")
    deterministic = type(kernels)(kernels.device, kernels.dtype, replace(kernels.card, deterministic=True))
    with deterministic.active():
        yield deterministic


def assert_same(kernels, first, second):
    if is_interpreted(kernels):  # its products are BLAS's, in which a row's last bits depend on its place
        assert_rows_close(kernels, first, second.float())
    else:
        assert torch.equal(first, second)


def in_pieces(compute, cuts):
    return torch.cat([compute(slice(*piece)) for piece in pairwise(cuts)])


CUTS = [0, 1, 4, 20, 50, 110, 200, 325, 500, 750, 1100, 2300]


@pytest.mark.parametrize(
    ("outputs", "inputs", "code"),
    [
        (2 * 3300, 200, None),
        (264, 4104, None),
        (2 * 75, 2050, None),
        (2 * 1032, 8192, "int4"),
        (200, 8192, "fp8"),
        (2 * 75, 2048, "int8"),
    ],
)
def test_matmuls(kernels, outputs, inputs, code):
    skip_in_interpreter(kernels, unless=outputs == 150 and code is None)
    cuts, gated = CUTS[:3] if is_interpreted(kernels) else CUTS, outputs not in (200, 264)
    weight = normal(kernels, outputs, inputs, scale=inputs**-0.5)
    if code is not None:
        weight = random_quantised(outputs, inputs, code, 128, fp8_inputs=code == "fp8")
    bias, norm = normal(kernels, outputs), make_norm(kernels, "rms", inputs)
    x, residual = normal(kernels, cuts[-1], inputs), normal(kernels, cuts[-1], outputs)
    matrix = kernels.pack(weight, bias, gated=gated)

    def product(rows, kernels=kernels, matrix=matrix):
        ending = {"activation": "silu"} if gated else {"residual": moved(kernels, residual[rows])}
        return kernels.linear(moved(kernels, x[rows]), matrix, norm=moved(kernels, norm), **ending)

    whole = product(slice(None))
    assert_same(kernels, whole, in_pieces(product, cuts))
    expected = product(slice(-300, None), REFERENCE, REFERENCE.pack(weight, bias, gated=gated))
    assert_rows_close(kernels, whole[-300:], expected, at_least=0.05 * (code == "fp8"))


@pytest.mark.parametrize("codes", [None, "mxfp4"])
def test_experts(kernels, codes):
    skip_in_interpreter(kernels)
    experts, x = random_experts(kernels, 16, 4, 320, 96, codes=codes).packed(kernels), normal(kernels, CUTS[-1], 320)

    def mixed(rows):
        return kernels.mix_experts(moved(kernels, x[rows]), experts, batch_of(len(x[rows]), kernels.device))

    assert_same(kernels, mixed(slice(None)), in_pieces(mixed, CUTS))


def test_adapters(kernels):
    skip_in_interpreter(kernels)
    inputs, cuts = 2200, [*CUTS, 4500]
    matrix, x = kernels.pack(normal(kernels, 96, inputs, scale=inputs**-0.5)), normal(kernels, cuts[-1], inputs)
    slots, token_slots = kernels.allocate_adapters(matrix, [64, 32], 2, 32), torch.randint(-1, 2, [len(x)])
    for slot, rank in enumerate((5, 20)):
        kernels.fill_slot(slots, slot, [random_factors(part, inputs, rank, dora=rank > 8) for part in (64, 32)])

    def product(rows):
        adapters = Adapters(slots, make_routing(token_slots[rows].tolist(), 2, kernels.device))
        return kernels.linear(moved(kernels, x[rows]), matrix, adapters=adapters)

    assert torch.equal(product(slice(None)), in_pieces(product, cuts))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "window", "cache_dtype"),
    [(8, 2, 128, None, None), (1, 1, 16, None, None), (7, 1, 80, 700, None), (4, 2, 64, None, torch.float8_e4m3fn)],
)
def test_attention(kernels, heads, kv_heads, size, window, cache_dtype):
    skip_in_interpreter(kernels, unless=size == 16 and kernels.dtype == torch.float16)
    cuts = (
        [0, 511, 512, 513, 520] if is_interpreted(kernels) else [0, 1, 70, 511, 512, 513, 1030, 1035, 4700, 4701, 5300]
    )
    length, angles = cuts[-1], torch.randn(cuts[-1], size // 2)
    rotary = torch.cat([angles.cos(), angles.sin()], 1)
    plain_spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, window=window)
    qkv, count = normal(kernels, length, (heads + 2 * kv_heads) * size), -(-length // 32)
    blocks = random.Random(0).sample(range(count), count)

    def in_chunks(kernels, cuts, copies=1):
        """Copies ahead of the sequence take the places for partial results."""
        spec = replace(plain_spec, rotary=rotary.to(kernels.device))
        cache = kernels.allocate_cache(spec, count, 32, cache_dtype)
        cache.keys.view(torch.uint8).fill_(0xFF), cache.values.view(torch.uint8).fill_(0xFF)  # NaN

        def attended(rows):
            run, many = range(length)[rows], copies if rows.stop - rows.start < 10 else 1
            batch = make_batch([run] * many, [blocks] * many, 32, kernels.device, num_decoding=many * (len(run) == 1))
            return kernels.attend(moved(kernels, qkv[rows].repeat(many, 1)), spec, cache, batch)[-len(run) :]

        return in_pieces(attended, cuts)

    whole = in_chunks(kernels, cuts if is_interpreted(kernels) else [0, length])
    assert_rows_close(kernels, whole, in_chunks(REFERENCE, [0, length]), at_least=0.1 * (cache_dtype is not None))
    for copies in () if is_interpreted(kernels) else (1, 300):
        assert torch.equal(whole, in_chunks(kernels, cuts, copies))
