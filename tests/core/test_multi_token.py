"""Drafts by Qwen3.5's own head are the reference's, and change no output."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.checkpoints import tiny_checkpoint, write_checkpoint
from tests.core.oracle import random_prompts
from tests.core.test_speculation import (  # noqa: F401  (fixtures)
    drafted_and_accepted,
    every_kind_of_request,
    free_drafts,
    results,
    small_steps_need_one_thread,
)
from tests.core.test_structured import mixed_batch
from tests.multi_token import Head, WithHead
from tests.text import vocabularies
from tokenmill import SamplingParams
from tokenmill.core import warm_up
from tokenmill.errors import ModelError, ValidationError
from tokenmill.lora.request import LoRARequest
from tokenmill.plan import StepCosts
from tokenmill.scheduler.speculation.scheduler import SpeculativeScheduler
from tokenmill.text.tokenizer import Tokenizer

pytestmark = pytest.mark.usefixtures("free_drafts")

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)
TIGHT = {"async_scheduling": True, "max_model_len": 96, "num_gpu_blocks_override": 8, "max_num_batched_tokens": 19}


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return cache(lambda family, **options: WithHead(family, tmp_path_factory.mktemp(family), **options))


@pytest.fixture
def able(with_head):
    return with_head("qwen3_5_text", often_right=True)


def watch_drafts(llm):
    """A list that gets each run of drafts: the job's tokens, the drafts, and the head's state that drew each."""
    engine, runs = llm._local._engine, []
    record, head = engine.scheduler.record, engine.runner.draft

    def recording(plan, result):
        requests, first = dict(engine.scheduler._requests), engine.scheduler.limits.max_draws
        for chunk in plan.chunks:
            if chunk.num_drafts and chunk.job.id in requests:
                rows = [-1 - draft for draft in chunk.token_ids[1:]]
                with head.kernels.active():
                    states = head.states[rows].float().cpu()
                drafts = [result.draft_ids[row - first] for row in rows]
                runs.append((list(requests[chunk.job.id].token_ids), drafts, states))
        return record(plan, result)

    engine.scheduler.record = recording
    return runs


def assert_drafts_match(model, runs):
    assert len(runs) >= 4
    for token_ids, drafts, states in runs:
        expected = model.draft_logits(token_ids, drafts)
        torch.testing.assert_close(states @ model.model.lm_head.weight.data.T, expected, atol=5e-3, rtol=0)
        assert drafts == expected.argmax(1).tolist()


@pytest.mark.parametrize(("family", "often_right"), [("qwen3_5_text", True), ("qwen3_5_moe", False)])
def test_drafts_are_the_references_through_chunks_hits_and_preemptions(make_llm, with_head, family, often_right):
    model = with_head(family, often_right=often_right)
    llm = make_llm(model.folder, language_model_only=True, **MTP, **TIGHT)
    runs, stem = watch_drafts(llm), random_prompts([47])[0]["prompt_token_ids"]
    # The second shares two blocks of tokens with the first, but not the token after them.
    prompts = [stem[:35], [*stem[:32], 5, 6], stem[::-1], stem[:1], stem[3:34]]
    llm.generate([{"prompt_token_ids": each} for each in prompts], GREEDY)
    assert llm._local._engine.scheduler.num_preemptions
    assert_drafts_match(model, runs[::6])
    runs.clear()
    llm.reset_prefix_cache()
    short = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    outputs = [llm.generate({"prompt_token_ids": each}, short)[0] for each in prompts[:2] * 2]
    assert [output.num_cached_tokens for output in outputs] == [0, 16, 32, 32]
    assert_drafts_match(model, runs)


@pytest.mark.parametrize("options", [{"async_scheduling": False, "max_model_len": 96}, TIGHT], ids=["roomy", "tight"])
def test_every_kind_of_request_gets_the_same_bits(make_llm, able, options):
    expected = results(make_llm(able.folder, max_model_len=96, deterministic=True), *every_kind_of_request())
    llm = make_llm(able.folder, deterministic=True, **MTP, **options)
    for _ in range(2):  # the second time from the prefix cache
        assert results(llm, *every_kind_of_request()) == expected
    drafted, accepted = drafted_and_accepted(llm)
    assert drafted / 4 < accepted < drafted - 50


@pytest.mark.parametrize(
    "options", [{"max_model_len": 96}, TIGHT, {"max_model_len": 2}], ids=["roomy", "tight", "least"]
)
def test_a_warm_up_has_the_head_draft_at_every_size_and_leaves_no_trace(make_llm, able, monkeypatch, options):
    llm = make_llm(able.folder, deterministic=True, **MTP, **options)
    engine, steps, request = llm._local._engine, [], (random_prompts([1]), GREEDY)
    expected, queue, limits = results(llm, *request), engine.runner.draft.queue, engine.scheduler.limits
    never_pays = replace(limits.speculation, costs=StepCosts(cheap_tokens=0, cheap_token=9, dear_token=9))
    engine.scheduler = SpeculativeScheduler(replace(limits, speculation=never_pays))
    monkeypatch.setattr(engine.runner.draft, "queue", lambda plan: steps.append(plan) or queue(plan))
    monkeypatch.setattr(warm_up, "BATCH_SIZES", (32, 4, 2, 1))
    warm_up.warm_up(engine, with_adapters=False, with_masks=False)
    if options == {"max_model_len": 96}:
        assert {1, 2, 4, limits.max_num_seqs} <= {len(plan.chunks) for plan in steps}
        assert max(chunk.start for plan in steps for chunk in plan.chunks) > 80
    assert engine.scheduler.load() == SpeculativeScheduler(limits).load()
    assert results(llm, *request) == expected


def test_a_sampled_draft_has_the_noise_of_its_draw(make_llm, able):
    llm = make_llm(able.folder, **MTP)
    llm.generate(random_prompts([5]), SamplingParams(temperature=5, seed=0, max_tokens=60, ignore_eos=True))
    drafted, accepted = drafted_and_accepted(llm)
    assert accepted > drafted / 2


def test_each_request_keeps_its_adapter(make_llm, able, tmp_path):
    write_adapter(able.folder, tmp_path, target_modules=["lm_head", "v_proj"])
    request, adapters = (random_prompts([20]) * 2, GREEDY), [LoRARequest("a", 1, str(tmp_path)), None]
    plain, llm = (make_llm(able.folder, enable_lora=True, deterministic=True, **each) for each in ({}, MTP))
    expected = results(plain, *request, lora_request=adapters)
    assert results(llm, *request, lora_request=adapters) == expected
    assert expected[0] != expected[1] and drafted_and_accepted(llm)[1] > 0


def test_constrained_replies_are_the_same(make_llm, tmp_path):
    vocabularies.llama3(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    tokens = {"vocab_size": tokenizer.pipeline.get_vocab_size(), "eos_token_id": tokenizer.eos_token_id}
    WithHead("qwen3_5_text", tmp_path, often_right=True, **tokens)
    options = {"skip_tokenizer_init": False, "deterministic": True, "async_scheduling": True}
    llm = make_llm(tmp_path, **options, **MTP)
    assert mixed_batch(llm) == mixed_batch(make_llm(tmp_path, **options))
    assert drafted_and_accepted(llm)[1] > 20


def test_replies_to_images_are_the_same(make_llm, tmp_path):
    from tests.seeing import Seeing, photos, prompt  # skips without Pillow

    seeing, weights = Seeing("qwen3_5", tmp_path), tmp_path / "model.safetensors"
    save_file(load_file(weights) | Head(seeing.model.model.language_model).state_dict(prefix="mtp."), weights)
    prompts = [prompt("What is in <boi><image><eoi>?", photos()[0]), prompt("And <boi><image>", photos()[1])]
    params = SamplingParams(temperature=0, max_tokens=20, allowed_token_ids=[20, 21], logprobs=1)
    options = {"skip_tokenizer_init": False, "deterministic": True, "max_num_batched_tokens": 19}
    llm = make_llm(tmp_path, async_scheduling=True, **options, **MTP)
    assert results(llm, prompts, params) == results(make_llm(tmp_path, **options), prompts, params)
    drafted, accepted = drafted_and_accepted(llm)
    assert 0 < accepted < drafted


@pytest.mark.parametrize("module", ["model.layers.", "mtp."])
def test_either_the_model_or_the_head_may_be_quantised(make_llm, able, tmp_path, module):
    tensors = dict(able.tensors)
    for name, weight in able.tensors.items():
        if name.startswith(module) and name.endswith(("_proj.weight", "fc.weight")):
            tensors[f"{name}_scale"] = scale = weight.abs().max() / 448
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    folder = write_checkpoint(tmp_path, able.model.config, tensors, quantization_config=fp8)
    plain, llm = (make_llm(folder, dtype="bfloat16", deterministic=True, **each) for each in ({}, MTP))
    request = random_prompts(range(5, 13)), GREEDY
    assert results(llm, *request) == results(plain, *request)
    assert drafted_and_accepted(llm)[1] > 10  # a head that is misread gets about one in 331 right


def test_with_dummy_weights_only_the_config_is_needed(make_llm, with_head, tmp_path):
    with_head("qwen3_5_moe", often_right=False).text.config.save_pretrained(tmp_path)
    llm = make_llm(tmp_path, load_format="dummy", quantization="int8", speculative_config={"method": "qwen3_next_mtp"})
    assert len(results(llm, random_prompts([5]), GREEDY)[0][1][0].token_ids) == 20
    assert drafted_and_accepted(llm)[0] > 0


def test_a_head_that_cannot_be_used_is_refused_with_the_cause(make_llm, able, tiny_llama, tmp_path):
    with pytest.raises(ValidationError, match=r"'mtp' .* not supported for a llama model"):
        make_llm(tiny_llama, **MTP)
    with pytest.raises(ValidationError, match="'mtp' cannot run in a pipeline"):
        make_llm(able.folder, pipeline_parallel_size=2, **MTP)
    with pytest.raises(ModelError, match="have no multi-token head"):
        make_llm(tiny_checkpoint("qwen3_5_text", tmp_path / "bare"), **MTP)
    deeper = able.tensors | {"mtp.layers.1.input_layernorm.weight": torch.zeros(96)}
    with pytest.raises(ModelError, match=r"no place for, such as 'mtp\.layers\.1"):
        make_llm(write_checkpoint(tmp_path / "deeper", able.model.config, deeper), **MTP)
