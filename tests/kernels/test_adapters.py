"""Adapters in slots against weights that have them merged in, token by token."""

import random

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
from tests.kernels.quantised import make_routing, random_factors, random_quantised
from tokenmill.kernels.operands import Adapters

NUM_SLOTS, MAX_RANK = 4, 24
ROUNDED_INPUTS = 5e-4


def fill_slots(kernels, matrix, parts, inputs, *, table=False):
    """Slot 0 was refilled with less, 1 has DoRA and mixed ranks, 2 leaves this matrix alone, and 3 is full."""

    def factors(ranks, **options):
        pairs = zip(parts, ranks, strict=False)
        return [rank and random_factors(size, inputs, rank, one_hot=table, **options) for size, rank in pairs]

    slots = kernels.allocate_adapters(matrix, parts, NUM_SLOTS, MAX_RANK, table=table)
    kernels.fill_slot(slots, 0, factors([MAX_RANK] * 3, dora=True))
    contents = [factors([3, None, 8]), factors([17, 4, None], dora=True), [None] * len(parts), factors([MAX_RANK] * 3)]
    for slot, content in enumerate(contents):
        kernels.fill_slot(slots, slot, content)
    return slots, contents


def merged(weight, parts, factors):
    rows = [
        part if each is None else (part + each.up @ each.down) * (1 if each.gains is None else each.gains[:, None])
        for part, each in zip(weight.split(parts), factors, strict=True)
    ]
    return torch.cat(rows)


def by_slot(token_slots, weight, parts, contents, compute):
    results = [compute(merged(weight, parts, each)) for each in contents] + [compute(weight)]
    return torch.stack([results[slot][token] for token, slot in enumerate(token_slots)])


def mixes(kernels):
    rng = random.Random(0)
    sizes = (40,) if is_interpreted(kernels) else (1, 7, 40, 600)
    return [[1], *([rng.randrange(-1, NUM_SLOTS) for _ in range(size)] for size in sizes)]


CASES = {
    # parts, inputs, code, norm, bias, activation, gated, residual
    "qkv": ((96, 24, 24), 200, None, "rms", True, None, False, False),
    "gate-up": ((136, 136), 576, None, "rms", True, "silu", True, False),
    "fused-gate-up": ((2 * 75,), 37, None, None, False, "gelu", True, False),
    "down": ((50,), 2200, None, None, False, None, False, True),
    "quantised": ((72, 72), 256, "int4", "layer", False, "silu", True, False),
}


@pytest.mark.parametrize("name", CASES)
def test_linear(kernels, name):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    parts, inputs, code, norm_kind, has_bias, activation, gated, has_residual = CASES[name]
    outputs = sum(parts)
    stored = (
        random_quantised(outputs, inputs, code, 64, order=True)
        if code
        else normal(kernels, outputs, inputs, scale=inputs**-0.5)
    )
    weight = stored.dequantised() if code else stored
    bias, norm = normal(kernels, outputs) if has_bias else None, make_norm(kernels, norm_kind, inputs)
    matrix = kernels.pack(stored, bias, gated=gated)
    slots, contents = fill_slots(kernels, matrix, parts, inputs)
    for token_slots in mixes(kernels):
        count, padded = len(token_slots), len(token_slots) + 3
        x = normal(kernels, padded, inputs, scale=2)
        residual = normal(kernels, padded, outputs) if has_residual else None
        adapters = Adapters(slots, make_routing(token_slots, NUM_SLOTS, kernels.device, padded=padded))
        options = {"activation": activation, "residual": moved(kernels, residual), "adapters": adapters}
        actual = kernels.linear(moved(kernels, x), matrix, norm=moved(kernels, norm), **options)

        def plain(weight, x=x):
            return REFERENCE.linear(x, REFERENCE.pack(weight, bias, gated=gated), norm=norm, activation=activation)

        expected = by_slot(token_slots, weight, parts, contents, plain) + (residual[:count] if has_residual else 0)
        assert_rows_close(kernels, actual[:count], expected, at_least=ROUNDED_INPUTS if code else 0)


@pytest.mark.parametrize("tuned", [True, False])
def test_the_embedding_and_the_logits(kernels, tuned):
    kernels = kernels if tuned else REFERENCE
    vocabulary, size = 331, 72
    table = normal(kernels, vocabulary, size)
    matrix = kernels.pack(table)
    table_slots, table_contents = fill_slots(kernels, matrix, [size], vocabulary, table=True)
    head_slots, head_contents = fill_slots(kernels, matrix, [vocabulary], size)
    for token_slots in mixes(kernels):
        routing, ids = (
            make_routing(token_slots, NUM_SLOTS, kernels.device),
            torch.randint(vocabulary, [len(token_slots)]),
        )
        embedded = kernels.embed(matrix, ints(ids.tolist(), kernels.device), Adapters(table_slots, routing))
        expected = by_slot(token_slots, table.T, [size], table_contents, lambda weight, ids=ids: weight.T[ids])
        assert_rows_close(kernels, embedded, expected)

        x = normal(kernels, len(token_slots), size)
        logits = kernels.logits(moved(kernels, x), matrix, adapters=Adapters(head_slots, routing))
        assert logits.dtype == torch.float32
        assert_rows_close(
            kernels, logits, by_slot(token_slots, table, [vocabulary], head_contents, lambda w, x=x: x @ w.T)
        )


def test_every_token_is_in_one_tile_of_its_slot():
    rng = random.Random(0)
    for _ in range(200):
        num_slots, count = rng.randint(1, 9), rng.choice([1, 2, 17, 100, 513, 900])
        token_slots = rng.choices(range(-1, num_slots), [rng.random() ** 3 for _ in range(num_slots + 1)], k=count)
        routing = make_routing(token_slots, num_slots, "cpu", padded=count + rng.choice([0, 5]))
        tiles = zip(routing.tile_slots.tolist(), routing.tile_tokens.tolist(), strict=True)
        placed = [(token, slot) for slot, tokens in tiles for token in tokens if token >= 0]
        assert sorted(placed) == list(enumerate(token_slots))
        assert routing.token_slots[:count].tolist() == token_slots
