"""Recurrent layers' state slots and snapshots, against transformers."""

import pytest
import torch

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import all_tokens, errors_against, load_oracle, random_prompts
from tests.core.ranks.conftest import make_ranks, ranks  # noqa: F401
from tests.core.test_speculation import (  # noqa: F401
    NGRAM,
    drafted_and_accepted,
    free_drafts,
    small_steps_need_one_thread,
)
from tests.core.test_windows import PARAMS, REPETITIVE, SCORED, TIGHT, generate, scheduler_of
from tokenmill import SamplingParams
from tokenmill.kernels.operands import States


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The first of two stages has no layer that attends."""
    types = ["linear_attention"] * 3 + ["full_attention"]
    return tiny_checkpoint("qwen3_5_text", tmp_path_factory.mktemp("hybrid"), num_hidden_layers=4, layer_types=types)


@pytest.fixture(scope="module")
def oracle(hybrid):
    return load_oracle(hybrid)


def states_of(llm):
    return [cache for cache in llm._local._engine.runner._caches if isinstance(cache, States)]


def test_in_odd_chunks_and_a_small_cache_whose_slots_held_anything(make_llm, hybrid, oracle):
    llm = make_llm(hybrid, max_model_len=140, max_num_seqs=3, **TIGHT)
    with llm._local._engine.runner.kernels.active():
        for states in states_of(llm):
            states.matrices.fill_(torch.nan), states.tails.fill_(torch.nan)
    outputs = generate(llm, random_prompts([3, 90, 17, 1, 64]), [PARAMS, SCORED, PARAMS, PARAMS, PARAMS])
    assert scheduler_of(llm).num_preemptions > 0
    assert errors_against(oracle, outputs).max() < 1e-3


def test_the_next_turn_and_other_choices_go_on_from_snapshots(make_llm, hybrid, oracle):
    llm = make_llm(hybrid, max_num_batched_tokens=37, async_scheduling=True)
    (first,) = generate(llm, random_prompts([50]))
    turns = [{"prompt_token_ids": all_tokens(first)[:length] + [9] * 10} for length in (90, 50, 46)]
    outputs = generate(llm, turns + random_prompts([20], seed=1) * 2)
    assert [output.num_cached_tokens for output in outputs] == [80, 48, 32, 0, 16]
    assert errors_against(oracle, outputs).max() < 1e-3


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("drafter", ["ngram", "draft_model"])
def test_rejected_drafts_are_rolled_back(make_llm, hybrid, oracle, tiny_llama, drafter):
    config = NGRAM if drafter == "ngram" else {"model": str(tiny_llama), "num_speculative_tokens": 3}
    llm = make_llm(hybrid, speculative_config=config, max_num_batched_tokens=23, async_scheduling=True)
    outputs = generate(llm, random_prompts([30, 3]), REPETITIVE)
    outputs += generate(llm, [{"prompt_token_ids": all_tokens(outputs[0])}], REPETITIVE)
    assert outputs[2].num_cached_tokens == 64
    assert errors_against(oracle, outputs).max() < 1e-3
    drafted, accepted = drafted_and_accepted(llm)
    assert 0 < accepted < drafted


def test_stages_and_shards(make_ranks, hybrid, oracle):  # noqa: F811
    llm = make_ranks(hybrid, shards=2, stages=2, **TIGHT)
    outputs = generate(llm, random_prompts([40, 3]) * 2, SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2))
    assert outputs[2].num_cached_tokens == 32
    assert errors_against(oracle, outputs).max() < 1e-3


def test_slots_take_half_of_a_scarce_cache_and_limit_the_batch(make_llm, hybrid, log_lines):
    llm = make_llm(hybrid, kv_cache_memory_bytes=2**21, max_num_seqs=256)
    limits, caches = scheduler_of(llm).limits, llm._local._engine.runner._caches
    state_bytes = sum(part.nbytes for states in states_of(llm) for part in states)
    assert 0.45 < state_bytes / 2**21 <= 0.5
    assert 0.95 < (state_bytes + 2 * caches[-1].keys.nbytes) / 2**21 <= 1
    assert 0.8 < limits.max_num_seqs / limits.num_state_slots < 0.9
    assert f"max_num_seqs is lowered from 256 to {limits.max_num_seqs}," in log_lines[-3]
    assert f"{limits.num_state_slots} recurrent states in float32" in log_lines[-1]


def test_the_states_type(make_llm, hybrid, device):
    halved = {"dtype": "float16", "mamba_ssm_cache_dtype": "float16"}
    with pytest.raises(ValueError, match="mamba_ssm_cache_dtype='float16' cannot be used"):
        make_llm(hybrid, **halved, deterministic=True)
    llm = make_llm(hybrid, **halved if device == "cuda" else {"dtype": "float16"})
    assert states_of(llm)[0].matrices.dtype == (torch.float16 if device == "cuda" else torch.float32)


def test_a_recurrent_draft_model_is_refused(make_llm, hybrid, tiny_llama):
    with pytest.raises(ValueError, match="has recurrent layers, which a draft model may not"):
        make_llm(tiny_llama, speculative_config={"model": str(hybrid), "num_speculative_tokens": 3})
