"""A replayed step gives what the same operations give when run at once."""

import gc
import threading
from dataclasses import replace

import pytest
import torch

from tests.kernels.batches import ints, make_batch
from tests.kernels.delta import Layer, random_delta, random_inputs
from tests.kernels.experts import batch_of, random_experts
from tests.kernels.quantised import make_routing, random_factors, random_quantised
from tokenmill.kernels.cpu import CpuKernels
from tokenmill.kernels.cpu.library import runnable_variants
from tokenmill.kernels.operands import Adapters, AttentionSpec, Norm, StateSlots

pytestmark = pytest.mark.skipif(not runnable_variants(), reason="the C kernels were not built")

SIZE, VOCAB = 24, 50


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return CpuKernels(torch.bfloat16, 2)


class TinyModel:
    def __init__(self, kernels, layers=3):
        self.kernels = kernels
        self.spec = AttentionSpec(2, 1, SIZE // 2, 0.3)
        self.norm = Norm(torch.ones(SIZE), 1e-5)
        self.table, self.qkv, self.out = (kernels.pack(torch.randn(n, SIZE) / 5) for n in (VOCAB, 2 * SIZE, SIZE))
        self.caches = [kernels.allocate_cache(self.spec, 2, 16) for _ in range(layers)]
        self.addresses = set()  # of intermediate results

    def __call__(self, batch):
        x = self.kernels.embed(self.table, batch.token_ids)
        for cache in self.caches:
            qkv = self.kernels.linear(x, self.qkv, norm=self.norm)
            attended = self.kernels.attend(qkv, self.spec, cache, batch)
            self.kernels.linear(attended, self.out, residual=x)
            self.addresses |= {qkv.data_ptr(), attended.data_ptr()}
        return x


def prompts(lengths, rows):
    """Two sequences of random tokens, in tensors whose sizes depend on `rows` alone."""
    batch = make_batch(list(map(range, lengths)), [[0], [1]], 16, "cpu", padding=rows - sum(lengths))
    batch.token_ids.random_(VOCAB)
    return batch


def test_a_replay_reads_new_contents_without_python(kernels):
    model, recorder, static, calls = TinyModel(kernels), kernels.recorder(), prompts([8, 8], 16), []

    out = torch.zeros(16, SIZE)

    def part():
        calls.append(1)
        kernels.add(out, model(static))

    for lengths in ([8, 8], [1, 9], [5, 0], [13, 3]):
        batch, rows = prompts(lengths, 16), sum(lengths)
        for name in ("token_ids", "positions", "slots", "query_starts", "context_lengths"):
            tensor = getattr(static, name)
            tensor.copy_(getattr(batch, name)[: len(tensor)])
        out.zero_()
        recorder.run("step", rows, part)
        assert torch.equal(out[:rows], model(batch)[:rows])
    assert len(calls) == 1


def test_a_replay_reads_new_routings_and_slots(kernels):
    table, ids, out = kernels.pack(random_quantised(VOCAB, SIZE, "int8", 16)), ints(range(8)), torch.zeros(8, VOCAB)
    table_slots = kernels.allocate_adapters(table, [SIZE], 2, 20, table=True)
    head_slots = kernels.allocate_adapters(table, [VOCAB], 2, 20)
    recorder, static = kernels.recorder(), make_routing([-1] * 8, 2, "cpu")

    def logits():
        x = kernels.embed(table, ids, Adapters(table_slots, static))
        return kernels.logits(x, table, adapters=Adapters(head_slots, static))

    for slot, rank, token_slots in [(0, 3, [0] * 8), (1, 20, [1, -1, 0, 1, 1]), (0, 17, [-1, 0, 1, 0, 0, 0])]:
        kernels.fill_slot(table_slots, slot, [random_factors(SIZE, VOCAB, rank, one_hot=True)])
        kernels.fill_slot(head_slots, slot, [random_factors(VOCAB, SIZE, rank, dora=True)])
        for tensor, contents in zip(static, make_routing(token_slots, 2, "cpu", padded=8), strict=True):
            tensor.copy_(contents)
        rows = len(token_slots)
        out.zero_()
        recorder.run("step", rows, lambda: kernels.add(out, logits()))
        assert torch.equal(out[:rows], logits()[:rows])


def test_a_replay_routes_new_tokens_within_a_bounded_workspace(kernels, monkeypatch):
    experts = random_experts(kernels, 8, 2, SIZE, 40, codes="mxfp4", biases=True).packed(kernels)
    recorder, static = kernels.recorder(), torch.zeros(64, SIZE)
    with monkeypatch.context() as patch:
        patch.setattr("tokenmill.kernels.cpu.kernels.EXPERT_WORKSPACE_BYTES", 5000)  # a few tokens to a round
        recorder.run("step", 1, lambda: kernels.mix_experts(static, experts, batch_of(64), residual=static))
    for rows in (64, 1, 37):
        x = static.normal_().clone()
        recorder.run("step", rows, pytest.fail)
        kernels.mix_experts(x[:rows], experts, batch_of(rows), residual=x[:rows])
        assert torch.equal(static, x)


def test_a_replay_reads_new_state_slots(kernels):
    spec = random_delta(kernels, 1, 2, 8, 12)
    inputs, out = random_inputs(kernels, spec, 8), torch.zeros(8, SIZE)
    recorder, replayed, plain = kernels.recorder(), Layer(kernels, spec, 3), Layer(kernels, spec, 3)
    static = replace(prompts([4, 4], 8), states=StateSlots(ints([-1, -1]), ints([-1] * 8)))
    for cut, rows, reads, writes in [(3, 8, [-1, -1], {2: 0, 7: 1}), (1, 2, [1, 0], {0: 2, 1: 0}), (5, 5, [2, -1], {})]:
        static.query_starts[1:], static.states.reads[:] = ints([cut, rows]), ints(reads)
        static.states.writes[:rows] = ints(writes.get(row, -1) for row in range(rows))  # the rest are stale
        out.zero_()
        recorder.run("step", rows, lambda: kernels.add(out, kernels.recur(*inputs, spec, replayed.states, static)))
        expected = plain.step(inputs, [(range(cut), reads[0], writes), (range(cut, rows), reads[1], writes)])
        assert torch.equal(out[:rows], expected)


def test_a_replay_normalises_every_run_of_the_live_rows(kernels):
    x, norm, out = torch.randn(8, SIZE), Norm(torch.randn(SIZE // 3), 1e-5), torch.zeros(8, SIZE)
    kernels.recorder().run("step", 5, lambda: kernels.add_normalized(out, x, norm))
    assert torch.equal(out[:5], kernels.normalize(x, norm)[:5])
    assert not out[5:].any()


def test_padding_is_not_computed(kernels):
    recorder, x = kernels.recorder(), torch.zeros(8, 4)
    assert [recorder.padded(rows) for rows in (1, 2, 3, 8, 9)] == [1, 2, 4, 8, 16]
    for rows in (5, 2):
        recorder.run("add", rows, lambda: kernels.add(x, torch.ones(8, 4)))
    assert x[:, 0].tolist() == [2, 2, 1, 1, 1, 0, 0, 0]


def test_layers_and_keys_share_a_few_buffers(kernels):
    model, recorder = TinyModel(kernels, layers=20), kernels.recorder()
    for rows in (16, 8, 4):
        recorder.run(rows, rows, lambda rows=rows: model(prompts([rows, 0], rows)))
    assert len(model.addresses) <= 8


def test_a_buffer_is_not_lent_while_a_view_of_it_lives(kernels):
    table, ids = kernels.pack(torch.eye(4)), ints([0, 1, 2, 3])
    out = torch.zeros(2, 4)

    def part():
        view = kernels.embed(table, ids)[2:]
        kernels.add(out, kernels.add(kernels.embed(table, ints([0, 0, 0, 0]))[:2], view))

    kernels.recorder().run("views", 4, part)
    assert out.tolist() == [[1, 0, 1, 0], [1, 0, 0, 1]]


def test_a_recording_keeps_its_operands_alive(kernels):
    recorder, out = kernels.recorder(), torch.zeros(4, SIZE)
    recorder.run("step", 4, lambda: kernels.add(out, TinyModel(kernels)(prompts([3, 1], 4))))
    first = out.clone()
    gc.collect()
    _litter = [torch.full((size,), -1, dtype=torch.int32) for size in range(1, 50) for _ in range(20)]
    recorder.run("step", 4, pytest.fail)
    assert torch.equal(out, 2 * first)


def test_an_interrupted_recording_leaves_nothing_behind(kernels):
    recorder, x, one = kernels.recorder(), torch.zeros(1, 1), torch.ones(1, 1)

    def interrupted():
        kernels.add(x, one)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        recorder.run("add", 1, interrupted)
    assert kernels.add(x, one).item() == 1
    recorder.run("add", 1, lambda: kernels.add(x, one))
    assert x.item() == 2


def test_only_the_recording_thread_and_kernels_are_recorded(kernels):
    other, x, one = CpuKernels(torch.float32, 1), torch.zeros(1, 1), torch.ones(1, 1)

    def part():
        thread = threading.Thread(target=kernels.add, args=(x, one))
        thread.start(), thread.join()
        other.add(x, one)

    recorder = kernels.recorder()
    for _ in range(2):
        recorder.run("nothing", 1, part)
        assert x.item() == 2
