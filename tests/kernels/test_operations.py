"""Every tuned operation against the float32 reference, on awkward shapes."""

import math
import random
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from tests.kernels.batches import ints, make_batch, make_draws, make_shared
from tests.kernels.comparing import (
    REFERENCE,
    assert_rows_close,
    is_interpreted,
    make_norm,
    make_sinks,
    moved,
    normal,
    skip_in_interpreter,
)
from tokenmill.kernels.operands import AttentionSpec
from tokenmill.plan import NO_TOKEN, pending_token


def test_fill_pending(kernels):
    token_ids = ints([5, pending_token(2), 0, pending_token(0), pending_token(1)] * 250, kernels.device)
    kernels.fill_pending(token_ids, ints([11, NO_TOKEN, 13], kernels.device))
    assert token_ids.tolist() == [5, 13, 0, 11, 0] * 250


@pytest.mark.parametrize(("rows", "size"), [(77, 40), (331, 1030), (5, 7)])
def test_embed_and_take_rows(kernels, rows, size):
    table, ids = normal(kernels, rows, size), [rows - 1, 0, 3, 3]
    embedded = kernels.embed(kernels.pack(table), ints(ids, kernels.device))
    assert torch.equal(embedded.cpu().float(), table[ids])
    out = torch.empty_like(embedded[:2])
    kernels.take_rows(embedded, ints([2, 0], kernels.device), out)
    assert torch.equal(out.cpu().float(), table[[3, rows - 1]])


@pytest.mark.parametrize("vocab_size", [5, 64, 2077])
def test_mask(kernels, vocab_size):
    rng, places = random.Random(0), [2, -1, 0, 2, 1]
    words = [[rng.choice([0, -1, rng.randrange(-(2**31), 2**31)]) for _ in range(0, vocab_size, 32)] for _ in range(3)]
    logits = torch.randn(len(places), vocab_size, generator=torch.Generator().manual_seed(0))
    masked = logits.to(kernels.device, copy=True)
    kernels.mask(masked, ints(words, kernels.device), ints(places, kernels.device))
    allowed = [
        [at < 0 or words[at][token // 32] >> token % 32 & 1 == 1 for token in range(vocab_size)] for at in places
    ]
    assert torch.equal(masked.cpu(), torch.where(torch.tensor(allowed), logits, -torch.inf))


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("size", [7, 576, 2560])
def test_normalize_and_add(kernels, kind, size):
    x, y, norm = normal(kernels, 5, size, scale=3, mean=1), normal(kernels, 5, size), make_norm(kernels, kind, size)
    normed = kernels.normalize(moved(kernels, x), moved(kernels, norm))
    assert kernels.add(normed, moved(kernels, y)) is normed
    assert_rows_close(kernels, normed, REFERENCE.normalize(x, norm) + y)


@pytest.mark.parametrize(("kind", "size"), [("rms", 1152), ("layer", 7)])
def test_add_normalized(kernels, kind, size):
    x, y, norm = normal(kernels, 5, size, scale=3, mean=1), normal(kernels, 5, size), make_norm(kernels, kind, size)
    residual, source = moved(kernels, y), moved(kernels, x)
    assert kernels.add_normalized(residual, source, moved(kernels, norm)) is residual
    assert_rows_close(kernels, residual, REFERENCE.normalize(x, norm) + y)
    assert torch.equal(source.cpu().float(), x)


@pytest.mark.parametrize(("factor", "soft_cap"), [(48, None), (1, 30), (0.37, 2.5)])
def test_scale_activations_and_logits(kernels, factor, soft_cap):
    x = normal(kernels, 3, 2077, scale=20)
    activations = moved(kernels, x)
    assert kernels.scale(activations, factor, soft_cap=soft_cap) is activations
    assert_rows_close(kernels, activations, REFERENCE.scale(x.clone(), factor, soft_cap=soft_cap))

    x[0, :6] = torch.tensor([0, 1e-3, 1e30, torch.inf, -torch.inf, torch.nan])
    logits = kernels.scale(x.to(kernels.device, copy=True), factor, soft_cap=soft_cap)
    expected = REFERENCE.scale(x.double(), factor, soft_cap=soft_cap).float()
    torch.testing.assert_close(logits.cpu(), expected, atol=2e-5, rtol=2e-6, equal_nan=True)


LINEAR_CASES = [
    # outputs, inputs, norm, bias, activation, gated, residual
    (64, 128, None, False, None, False, False),
    (331, 200, "rms", True, None, False, False),
    (2 * 75, 576, "rms", False, "silu", True, False),
    (2 * 40, 3208, "rms", True, "gelu_tanh", True, False),
    (96, 4096, None, False, None, False, True),
    (50, 1160, None, True, None, False, True),
    (136, 96, "layer", True, "gelu", False, False),
    (2 * 204, 2120, "rms", True, "silu", True, False),
    (260, 3336, None, True, None, False, True),
    (33, 37, "layer", True, "relu", False, False),
]


@pytest.mark.parametrize("case", LINEAR_CASES, ids=lambda case: "-".join(map(str, case)))
def test_linear(kernels, case):
    outputs, inputs, norm_kind, has_bias, activation, gated, has_residual = case
    weight = normal(kernels, outputs, inputs, scale=inputs**-0.5)
    bias, norm = normal(kernels, outputs) if has_bias else None, make_norm(kernels, norm_kind, inputs)
    matrix, reference_matrix = (each.pack(weight, bias, gated=gated) for each in (kernels, REFERENCE))
    for tokens in (1, 3, 8, 13, 16, 29, *((64, 90, 128, 131, 250, 300) if kernels.device.type == "cuda" else ())):
        x = normal(kernels, tokens, inputs, scale=2)
        residual = normal(kernels, tokens, outputs) if has_residual else None
        into = moved(kernels, residual)
        actual = kernels.linear(
            moved(kernels, x), matrix, norm=moved(kernels, norm), activation=activation, residual=into
        )
        expected = REFERENCE.linear(x, reference_matrix, norm=norm, activation=activation, residual=residual)
        assert_rows_close(kernels, actual if into is None else into, expected)


@pytest.mark.parametrize("tokens", [1, 20])
def test_logits_from_a_transposed_weight(kernels, tokens):
    weight, bias = normal(kernels, 96, 1003, scale=0.1).T, normal(kernels, 1003)
    x, norm = normal(kernels, tokens, 96), make_norm(kernels, "rms", 96)
    actual = kernels.logits(moved(kernels, x), kernels.pack(weight, bias), norm=moved(kernels, norm))
    assert actual.dtype == torch.float32
    assert_rows_close(kernels, actual, REFERENCE.logits(x, REFERENCE.pack(weight, bias), norm=norm))


ATTENTION_CASES = {
    "llama": {"heads": 8, "kv_heads": 2, "size": 128, "rotated": 128, "block_size": 32},
    "qwen3": {"heads": 4, "kv_heads": 2, "size": 64, "rotated": 64, "norm": "rms"},
    "phi": {"heads": 2, "kv_heads": 2, "size": 80, "rotated": 32, "norm": "layer", "block_size": 48},
    "seven_to_one": {"heads": 7, "kv_heads": 1, "size": 96, "rotated": 96, "block_size": 128},
    "nineteen_to_one": {"heads": 19, "kv_heads": 1, "size": 32},
    "wide": {"heads": 2, "kv_heads": 1, "size": 256, "rotated": 256},
    "narrow": {"heads": 3, "kv_heads": 3, "size": 10, "rotated": 6},
    "window": {"heads": 3, "kv_heads": 1, "size": 64, "rotated": 64, "window": 37},
    "encoder": {"heads": 2, "kv_heads": 2, "size": 32, "causal": False},
    "encoder_window": {"heads": 2, "kv_heads": 1, "size": 32, "causal": False, "window": 20},
    "capped": {"heads": 4, "kv_heads": 2, "size": 128, "rotated": 128, "soft_cap": 1.5},
    "capped_window": {"heads": 2, "kv_heads": 1, "size": 256, "norm": "rms", "soft_cap": 50.0, "window": 37},
    "sinks": {"heads": 16, "kv_heads": 2, "size": 64, "rotated": 64, "sinks": True},
    "sinks_window": {"heads": 8, "kv_heads": 1, "size": 64, "rotated": 64, "sinks": True, "window": 128},
    "capped_sinks": {"heads": 6, "kv_heads": 2, "size": 32, "soft_cap": 1.5, "sinks": True},
}
INTERPRETED_CASES = ["qwen3", "phi", "seven_to_one", "encoder", "encoder_window", "capped_sinks"]


class Both:
    """One attention layer on the tuned kernels and on the reference, whose caches begin as NaN."""

    def __init__(
        self, kernels, lengths, heads, kv_heads, size, rotated=0, norm=None, block_size=16, sinks=False, **rest
    ):
        self.kernels, self.block_size = kernels, block_size
        angles = torch.rand(max(lengths), rotated // 2) * math.tau
        rotary = torch.cat([angles.cos(), angles.sin()], 1) if rotated else None
        norms = make_norm(kernels, norm, size), make_norm(kernels, norm, size)
        sinks = make_sinks(heads) if sinks else None
        self.reference_spec = AttentionSpec(heads, kv_heads, size, size**-0.5, rotary, *norms, sinks=sinks, **rest)
        rotary, sinks = (None if each is None else each.to(kernels.device) for each in (rotary, sinks))
        self.spec = AttentionSpec(
            heads, kv_heads, size, size**-0.5, rotary, *(moved(kernels, n) for n in norms), sinks=sinks, **rest
        )
        counts = [-(-length // block_size) for length in lengths]
        blocks = random.Random(0).sample(range(sum(counts) + 2), sum(counts))
        self.tables = [[blocks.pop() for _ in range(count)] for count in counts]
        self.unused_block = min(set(range(sum(counts) + 2)).difference(*self.tables))
        self.cache = kernels.allocate_cache(self.spec, sum(counts) + 2, block_size)
        self.reference_cache = REFERENCE.allocate_cache(self.spec, sum(counts) + 2, block_size)
        for cache in (self.cache, self.reference_cache):
            cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)

    def fill(self, runs):
        """A long first step. The interpreter, whose layout is the reference's, takes the reference's cache instead."""
        if not is_interpreted(self.kernels):
            return self.check_step(runs)
        spec, tables = self.reference_spec, [self.tables[sequence] for sequence in runs]
        batch = make_batch(list(runs.values()), tables, self.block_size, "cpu")
        qkv = normal(self.kernels, len(batch.slots), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)
        REFERENCE.attend(qkv, spec, self.reference_cache, batch)
        self.cache.keys.copy_(self.reference_cache.keys), self.cache.values.copy_(self.reference_cache.values)

    def check_step(self, runs, num_decoding=0, padding=0, groups=()):
        """`runs` maps sequences to the positions that the step computes."""
        spec, tables, runs = self.spec, [self.tables[sequence] for sequence in runs], list(runs.values())
        tokens = sum(map(len, runs))
        qkv = normal(self.kernels, tokens + padding, (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_size)
        qkv[tokens:] = torch.nan
        tuned, plain = (
            make_batch(runs, tables, self.block_size, device, num_decoding=num_decoding, padding=padding)
            for device in (self.kernels.device, "cpu")
        )
        if groups:
            tuned = replace(tuned, shared=make_shared(groups, tuned))
        expected = REFERENCE.attend(qkv.clone(), self.reference_spec, self.reference_cache, plain)
        for _layer in range(2):  # the second finds what the first left in the batch
            actual = self.kernels.attend(moved(self.kernels, qkv), spec, self.cache, tuned)
            assert_rows_close(self.kernels, actual[:tokens], expected[:tokens])
            if num_decoding < len(runs):
                break


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_through_prefill_and_decode(kernels, case):
    # The interpreter takes float16 through the tensor cores' tilings, and float32 through the others.
    skip_in_interpreter(kernels, unless=case in (INTERPRETED_CASES if kernels.dtype == torch.float16 else ["window"]))
    layer = Both(kernels, [140, 70, 40], **ATTENTION_CASES[case])
    layer.check_step({0: range(131), 1: range(1), 2: range(16)})
    layer.check_step({0: range(131, 132), 2: range(16, 17), 1: range(1, 64)}, num_decoding=2, padding=3)
    layer.check_step({0: range(132, 133), 1: range(64, 65), 2: range(17, 18)}, num_decoding=3, padding=1)
    layer.check_step({1: range(65, 66)}, num_decoding=1)


def test_a_new_prompt_reads_keys_that_the_same_step_stores(kernels):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16)
    layer = Both(kernels, [48, 48, 48, 48], **ATTENTION_CASES["qwen3"])
    layer.tables[1][:2], layer.tables[3][:1] = layer.tables[0][:2], layer.tables[2][:1]
    layer.check_step({0: range(31)})
    layer.check_step({0: range(31, 32), 1: range(32, 33), 3: range(16, 21), 2: range(20)}, num_decoding=1)


@pytest.mark.parametrize("case", ["llama", "qwen3", "phi", "nineteen_to_one", "window", "capped", "sinks"])
def test_a_few_tokens_at_once_on_a_long_context(kernels, case):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16 and case == "nineteen_to_one")
    layer = Both(kernels, [430, 30], **ATTENTION_CASES[case] | ({"window": 300} if case == "window" else {}))
    layer.fill({0: range(389), 1: range(20)})
    layer.check_step({0: range(389, 394)}, padding=3)
    layer.check_step({1: range(20, 21), 0: range(394, 430)}, num_decoding=1)


@pytest.mark.parametrize("case", ["llama", "qwen3", "phi", "nineteen_to_one", "window", "capped_sinks"])
def test_sequences_that_share_a_prefix(kernels, case):
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16 and case == "qwen3")
    count = 3 if is_interpreted(kernels) else 37
    layer = Both(kernels, [600] * (count + 4), **ATTENTION_CASES[case])
    size, large, pair, alone = layer.block_size, [*range(1, count), count + 2], [0, count], count + 1
    groups = [(large, 288 // size * size), (pair, size)]
    computed = {alone: range(40)}
    for (leader, *others), length in groups:
        computed[leader] = range(length + 170)
        for own, member in enumerate(others):  # the first has nothing of its own yet
            layer.tables[member][: length // size] = layer.tables[leader][: length // size]
            computed[member] = range(length, length + own)
    layer.fill({sequence: run for sequence, run in computed.items() if run})
    for step, joining in enumerate([{}, {count + 3: range(21)}]):
        runs = {sequence: range(run.stop + step, run.stop + step + 1) for sequence, run in sorted(computed.items())}
        layer.check_step(runs | joining, num_decoding=len(runs), padding=2, groups=groups)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "block_size"), [(32, 8, 128, 32), (28, 4, 64, 48), (24, 24, 128, 256)]
)
def test_a_long_step_of_prompts(kernels, heads, kv_heads, size, block_size):
    if kernels.device.type == "cpu":
        pytest.skip("only a GPU has a kernel of its own for long steps")
    layer = Both(kernels, [1000, 700, 300, 1, 1100], heads, kv_heads, size, size, block_size=block_size)
    layer.check_step({0: range(999), 1: range(256), 2: range(200), 3: range(1)})
    layer.check_step({0: range(999, 1000), 1: range(256, 700), 2: range(200, 203), 4: range(1031)}, num_decoding=1)


@pytest.mark.parametrize("case", ["capped", "capped_window", "sinks", "sinks_window"])
def test_caps_and_sinks_on_long_contexts(kernels, case):
    """Where a context is split between workers, its sink still counts once."""
    skip_in_interpreter(kernels)
    length = 1100 if kernels.device.type == "cpu" else 4100
    layer = Both(kernels, [length + 3, 40], **ATTENTION_CASES[case], block_size=32)
    layer.check_step({0: range(length), 1: range(30)})
    layer.check_step({0: range(length, length + 1)}, num_decoding=1)
    layer.check_step({1: range(30, 31), 0: range(length + 1, length + 3)}, num_decoding=1, padding=1)


@pytest.mark.parametrize(("window", "block_size"), [(17, 16), (128, 48), (530, 16)])
def test_blocks_behind_a_window_may_belong_to_others(kernels, window, block_size):
    """Before each step, every entry that none of its queries sees is given a block of NaN."""
    skip_in_interpreter(kernels, unless=kernels.dtype == torch.float16 and window == 17)
    start = window - 1 + 2 * block_size  # the first query's window begins with a block
    cuts = list(
        accumulate([1, 1, block_size - 3, 1, 70, 1, *[600, 1] * (kernels.device.type == "cuda")], initial=start)
    )
    layer = Both(kernels, [cuts[-1]], heads=4, kv_heads=2, size=64, window=window, block_size=block_size)
    layer.fill({0: range(start)})
    for first, end in pairwise(cuts):
        behind = (first - window + 1) // block_size
        layer.tables[0][:behind] = [layer.unused_block] * behind
        layer.check_step({0: range(first, end)}, num_decoding=int(end - first == 1))


@pytest.mark.parametrize(("token", "fault"), [(20, torch.nan), (22, torch.inf)])
def test_a_token_that_is_nan_spoils_only_those_after_it(kernels, token, fault):
    layer = Both(kernels, [40], heads=2, kv_heads=1, size=32)
    qkv = normal(kernels, 40, 4 * 32)
    qkv[token, -1] = fault
    batch = make_batch([range(40)], layer.tables, 16, kernels.device)
    out = kernels.attend(moved(kernels, qkv), layer.spec, layer.cache, batch)
    assert out.isnan().any(1).tolist() == [False] * token + [True] * (40 - token)


def test_attention_over_a_long_context_and_many_sequences(kernels):
    skip_in_interpreter(kernels)
    longest, count = 5000, 300
    lengths = [longest] + [random.Random(index).randint(1, 24) for index in range(count)]
    layer = Both(kernels, [length + 2 for length in lengths], heads=2, kv_heads=1, size=64, rotated=64)
    layer.check_step(dict(enumerate(map(range, lengths))))
    layer.check_step({index: range(n, n + 1) for index, n in enumerate(lengths)}, num_decoding=len(lengths))
    layer.check_step({0: range(longest + 1, longest + 2)}, num_decoding=1)


SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.01},
    {"temperature": 2, "top_p": 0.3},
    {"temperature": 0.8, "top_p": 0.95},
    {"top_p": 1e-50},
    {"top_k": 1},
    {"top_k": 5, "temperature": 2},
    {"top_k": 200, "top_p": 0.5},
    {"min_p": 0.05},
    {"min_p": 1},
    {"min_p": 0.02, "top_k": 40, "top_p": 0.7, "temperature": 1.5},
]


def drawn(kernels, logits, rows):
    out = ints([-7] * len(rows), kernels.device)
    kernels.sample(logits.to(kernels.device), make_draws(rows, kernels.device), out)
    return out.tolist()


@pytest.mark.parametrize(("vocab_size", "coarse"), [(331, False), (5003, False), (5003, True), (151_936, False)])
def test_sampler_draws_the_references_tokens(kernels, vocab_size, coarse):
    skip_in_interpreter(kernels, unless=vocab_size == 5003 and kernels.dtype == torch.float32)
    rng = random.Random(0)
    words = ("seed_low", "seed_high")
    rows = [
        settings | {name: rng.randrange(-(2**31), 2**31) for name in words} | {"position": rng.randrange(9999)}
        for settings in SETTINGS * (1 if is_interpreted(kernels) or vocab_size > 10_000 else 8)
    ]
    logits = torch.randn(len(rows), vocab_size) * 2
    if coarse:  # ties everywhere, both zeros, and most tokens banned
        logits = logits.round().where(torch.rand_like(logits) < 0.2, -torch.inf)
    assert drawn(kernels, logits, rows) == drawn(REFERENCE, logits, rows)


@pytest.mark.parametrize("vocab_size", [331, 50_257])
def test_log_softmax(kernels, vocab_size):
    logits = (torch.randn(3, vocab_size) * 9).where(torch.rand(3, vocab_size) < 0.9, -torch.inf)
    logits[2] = logits[1]
    actual = kernels.log_softmax(logits.to(kernels.device)).cpu()
    torch.testing.assert_close(actual, logits.double().log_softmax(1).float(), atol=1e-5, rtol=1e-6)
    assert torch.equal(actual[1], actual[2])


@pytest.mark.parametrize(("vocab_size", "count"), [(3, 3), (331, 0), (331, 1), (331, 331), (5003, 21), (5003, 256)])
def test_rank(kernels, vocab_size, count):
    scores = torch.randn(5, vocab_size) * 9
    scores[1] = scores[1].sort().values
    scores[2] = scores[2].round()  # with ties
    scores[3, 2:] = -torch.inf
    scores[4] = torch.nan  # of a failed row, which must still give ids
    chosen = scores[:, 2].clone()
    ranks, ids, best = (
        each.cpu() for each in kernels.rank(scores.to(kernels.device), chosen.to(kernels.device), count)
    )
    ordered = scores[:4].sort(descending=True).values
    assert ranks[:4].tolist() == [1 + ordered[row].tolist().index(chosen[row].item()) for row in range(4)]
    assert torch.equal(best[:4], ordered[:, :count])
    assert torch.equal(scores.gather(1, ids.long())[:4], best[:4])
    assert all(len(set(row)) == count for row in ids.tolist())


def test_a_row_without_a_distribution_fails_alone(kernels):
    logits = torch.randn(8, 3000)
    logits[0::4, 2999], logits[1::4, 7], logits[2::4] = torch.nan, torch.inf, -torch.inf
    rows = [{"temperature": 0}] * 4 + [{"top_k": 3, "top_p": 0.5}] * 4
    tokens = drawn(kernels, logits, rows)
    assert [token == NO_TOKEN for token in tokens] == [True, True, True, False] * 2
    assert tokens == drawn(REFERENCE, logits, rows)
