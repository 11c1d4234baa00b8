"""Layers that free the pages behind their windows, and LongRoPE's switch, against transformers."""

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import (
    all_tokens,
    errors_against,
    load_oracle,
    oracle_logits,
    random_prompts,
    reported_and_expected,
)
from tests.core.ranks.conftest import make_ranks, ranks  # noqa: F401
from tests.core.test_speculation import (  # noqa: F401
    FEW,
    NGRAM,
    drafted_and_accepted,
    free_drafts,
    small_steps_need_one_thread,
)
from tokenmill import SamplingParams

PARAMS = SamplingParams(max_tokens=40, ignore_eos=True, seed=0, logprobs=2)
SCORED = SamplingParams(max_tokens=40, ignore_eos=True, seed=0, logprobs=2, prompt_logprobs=1)
REPETITIVE = SamplingParams(max_tokens=40, ignore_eos=True, seed=0, logprobs=2, allowed_token_ids=FEW)
TIGHT = {"max_num_batched_tokens": 23, "num_gpu_blocks_override": 9, "async_scheduling": True}
SWITCH = 40


def windowed_checkpoint(folder, pattern, window=21):
    """In the pattern, a layer is "w" or "f"."""
    types = [{"w": "sliding_attention", "f": "full_attention"}[letter] for letter in pattern]
    settings = {"use_sliding_window": True, "sliding_window": window, "layer_types": types}
    return tiny_checkpoint("qwen2", folder, num_hidden_layers=len(pattern), **settings)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its seven layers make one full group and three with a window, of which one is a layer short."""
    return windowed_checkpoint(tmp_path_factory.mktemp("mixed"), "wwfwwfw")


def generate(llm, prompts, params=PARAMS):
    return llm.generate(prompts, params, use_tqdm=False)


def scheduler_of(llm):
    return llm._local._engine.scheduler


@pytest.mark.parametrize(
    ("pattern", "windows"), [("ww", (21,)), ("wfwf", (None, 21)), ("ffffww", (None, None, 21)), ("wwfwwfw", None)]
)
def test_past_the_window_in_odd_chunks_and_a_small_cache(make_llm, tmp_path, pattern, windows):
    folder = windowed_checkpoint(tmp_path, pattern)
    llm = make_llm(folder, max_model_len=170, **TIGHT)
    outputs = generate(llm, random_prompts([3, 130, 17, 5, 64]), [PARAMS, SCORED, PARAMS, PARAMS, PARAMS])
    assert scheduler_of(llm).limits.windows == (windows or (None, 21, 21, 21))
    assert scheduler_of(llm).num_preemptions > 0
    assert errors_against(load_oracle(folder), outputs).max() < 1e-3


def test_hits_end_anywhere_in_an_earlier_prompt(make_llm, mixed):
    llm = make_llm(mixed, max_num_batched_tokens=37)
    (first,) = generate(llm, random_prompts([120]))
    outputs = generate(llm, [{"prompt_token_ids": [*all_tokens(first)[:length], 9]} for length in (20, 70, 160)])
    assert [output.num_cached_tokens for output in outputs] == [16, 64, 144]
    assert errors_against(load_oracle(mixed), outputs).max() < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_nothing_is_read_from_behind_a_window(make_llm, mixed, dtype):
    """After a hit, the entries before the windows name the first page, which is here no one's."""
    llm, prompts = make_llm(mixed, dtype=dtype), random_prompts([150])
    scheduler, runner = scheduler_of(llm), llm._local._engine.runner
    assert scheduler.pool.acquire(1) == [0]
    with runner.kernels.active():
        for cache in runner._caches:
            cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    outputs = generate(llm, prompts) + generate(llm, [{"prompt_token_ids": prompts[0]["prompt_token_ids"][:140]}])
    assert outputs[1].num_cached_tokens == 128
    assert errors_against(load_oracle(mixed), outputs).max() < (1e-3 if dtype == "float32" else 0.1)


def test_a_prefix_is_read_once_by_every_full_group_and_no_other(make_llm, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.runner.sharing.MIN_SAVING", 0)
    monkeypatch.setattr("tokenmill.kernels.interface.Kernels.reads_prefixes_once", True)
    folder = windowed_checkpoint(tmp_path, "ffffww")
    llm, hinted = make_llm(folder, enforce_eager=True), set()
    kernels = llm._local._engine.runner.kernels
    attend = kernels.attend

    def spy(qkv, spec, cache, batch):
        hinted.update([spec.window] if batch.shared else [])
        return attend(qkv, spec, cache, batch)

    monkeypatch.setattr(kernels, "attend", spy)
    stem = random_prompts([140])[0]["prompt_token_ids"]
    outputs = generate(llm, [{"prompt_token_ids": [*stem, last]} for last in FEW])
    assert hinted == {None}
    assert errors_against(load_oracle(folder), outputs).max() < 1e-3


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("drafter", ["ngram", "itself", "other windows"])
def test_drafts(make_llm, mixed, tmp_path, drafter):
    draft = windowed_checkpoint(tmp_path, "wf", window=50) if drafter == "other windows" else mixed
    config = NGRAM if drafter == "ngram" else {"model": str(draft), "num_speculative_tokens": 3}
    llm = make_llm(mixed, speculative_config=config, **TIGHT)
    outputs = generate(llm, random_prompts([70, 3, 30]), REPETITIVE)
    assert any(scheduler_of(llm).limits.windows)
    assert errors_against(load_oracle(mixed), outputs).max() < 1e-3
    drafted, accepted = drafted_and_accepted(llm)
    assert accepted > 0.95 * drafted if drafter == "itself" else 0 < accepted < drafted


def test_stages_and_shards(make_ranks, mixed):  # noqa: F811
    llm = make_ranks(mixed, shards=2, stages=2, **TIGHT)
    assert any(scheduler_of(llm).limits.windows)
    assert errors_against(load_oracle(mixed), generate(llm, random_prompts([80, 3, 30]))).max() < 1e-3


@pytest.mark.parametrize(
    ("full_head_size", "strides"), [(64, (1, 2)), (16, (2, 1, 1, 1)), (48, (2, 3))], ids=["wide", "narrow", "odd"]
)
def test_layers_of_unlike_widths_share_pages_and_some_have_none(make_llm, tmp_path, full_head_size, strides):
    types = [{"w": "sliding_attention", "f": "full_attention"}[letter] for letter in "wfwwfwf"]
    shape = {"head_dim": 32, "global_head_dim": full_head_size, "sliding_window": 21, "num_kv_shared_layers": 2}
    folder = tiny_checkpoint("gemma4_text", tmp_path, num_hidden_layers=7, layer_types=types, **shape)
    llm = make_llm(folder, max_model_len=170, **TIGHT)
    outputs = generate(llm, random_prompts([3, 130, 17, 64]))
    assert scheduler_of(llm).limits.strides == strides
    assert errors_against(load_oracle(folder), outputs).max() < 1e-3
    with pytest.raises(ValueError, match="would part layer 5 from layer 3, whose cache it reads"):
        make_llm(folder, pipeline_parallel_size=2)


def test_the_context_is_fitted_to_what_the_windows_hold(make_llm, mixed, log_lines):
    """A block is four pages of two layers. Each window takes at most four pages, and leaves the rest to the context."""
    block_bytes = 4 * 2 * 16 * 2 * 2 * 16 * 4
    llm = make_llm(mixed, kv_cache_memory_bytes=7 * block_bytes, max_num_batched_tokens=23)
    assert "holds 112 tokens" in log_lines[-1] and "context is 256, which takes the room of 112" in log_lines[-1]
    (output,) = generate(llm, random_prompts([216]))
    assert len(all_tokens(output)) == 256
    assert errors_against(load_oracle(mixed), [output]).max() < 1e-3
    make_llm(mixed, num_gpu_blocks_override=6, max_num_batched_tokens=23)
    assert "cut from the model's 256 tokens to the 192" in log_lines[-2]
    with pytest.raises(ValueError, match="max_model_len=193 does not fit in a cache of 192"):
        make_llm(mixed, num_gpu_blocks_override=6, max_num_batched_tokens=23, max_model_len=193)


@pytest.fixture(scope="module")
def long_rope(tmp_path_factory):
    factors = {"short_factor": [1 + 0.1 * at for at in range(8)], "long_factor": [2.0 + at for at in range(8)]}
    trained = {"original_max_position_embeddings": SWITCH}
    scaling = {"rope_type": "longrope", "factor": 256 / SWITCH} | factors | trained
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("long_rope"), rope_scaling=scaling, **trained)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("drafter", [None, "ngram", "itself"])
def test_long_rope_changes_every_tokens_factors_at_the_switch(make_llm, long_rope, drafter):
    config = {"ngram": NGRAM, "itself": {"model": str(long_rope), "num_speculative_tokens": 3}}.get(drafter)
    llm, oracle = make_llm(long_rope, speculative_config=config, **TIGHT), load_oracle(long_rope)
    stem = random_prompts([70])[0]["prompt_token_ids"]
    prompts = [{"prompt_token_ids": stem[:length]} for length in (70, 33, SWITCH - 1, SWITCH, SWITCH + 1, 9)]
    outputs = generate(llm, prompts, REPETITIVE) + generate(llm, prompts, SCORED)
    for output in outputs:
        token_ids, num_prompt = all_tokens(output), len(output.prompt_token_ids)
        logits = oracle_logits(oracle, token_ids)
        if num_prompt <= SWITCH:  # until then, transformers would have seen a short sequence
            logits[:SWITCH] = oracle_logits(oracle, token_ids[:SWITCH])
        reported, expected = reported_and_expected(output, logits.log_softmax(-1))
        assert (reported - expected).abs().max() < 1e-3
    if drafter == "itself":
        drafted, accepted = drafted_and_accepted(llm)
        assert accepted > 0.95 * drafted
