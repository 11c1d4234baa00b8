"""Beam search on real engines, against transformers."""

import pytest
import torch

from tests.adapters import write_adapter
from tests.beams import plain_search
from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import load_oracle, oracle_logits, random_prompts
from tests.core.ranks.conftest import make_ranks, ranks  # noqa: F401  (fixtures)
from tests.core.test_adapters import one_thread  # noqa: F401
from tests.multi_token import WithHead
from tests.seeing import Seeing, photos, prompt
from tokenmill import SamplingParams
from tokenmill.lora.request import LoRARequest
from tokenmill.runner import copies
from tokenmill.sampling_params import BeamSearchParams

ENDLESS = BeamSearchParams(beam_width=3, max_tokens=14, ignore_eos=True)
PROMPTS = random_prompts([28, 9, 16])
TIGHT = {"num_gpu_blocks_override": 5, "max_model_len": 48, "max_num_batched_tokens": 19, "async_scheduling": True}


def assert_as_transformers(oracle, outputs, prompts=PROMPTS, params=ENDLESS):
    """Without an end token, the two searches are the same."""
    width = params.beam_width
    oracle.generation_config.eos_token_id = None
    for given, output in zip(prompts, outputs, strict=True):
        theirs = oracle.generate(
            torch.tensor([given["prompt_token_ids"]]),
            attention_mask=torch.ones(1, len(given["prompt_token_ids"]), dtype=torch.long),
            **{"num_beams": width, "num_return_sequences": width, "max_new_tokens": params.max_tokens},
            **{"do_sample": False, "length_penalty": 0.0, "return_dict_in_generate": True, "output_scores": True},
        )
        assert [each.tokens for each in output.sequences] == theirs.sequences.tolist()
        logprobs = [each.cum_logprob for each in output.sequences]
        assert logprobs == pytest.approx(theirs.sequences_scores.tolist(), abs=2e-3)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", "qwen3_5_text"])
def test_beams_are_those_of_transformers_with_room_and_without(make_llm, tmp_path, family, monkeypatch):
    folder = tiny_checkpoint(family, tmp_path)
    roomy = make_llm(folder, enable_prefix_caching=False)
    outputs = roomy.beam_search(PROMPTS, ENDLESS)
    assert_as_transformers(load_oracle(folder), outputs)
    load = roomy._local._engine.scheduler.load()
    assert (load.num_computed_tokens, load.cache_usage) == (28 + 9 + 16 + 3 * 3 * 13, 0)

    monkeypatch.setattr(copies, "MAX_BYTES", 1)
    tight = make_llm(folder, **TIGHT)
    assert tokens_of(tight.beam_search(PROMPTS, ENDLESS)) == tokens_of(outputs)
    load = tight._local._engine.scheduler.load()
    assert load.num_preemptions > 0 and load.cache_usage == 0


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_beams_that_read_all_their_keys_together(make_llm, tiny_llama, monkeypatch):
    """Only a fork at the end of a block leaves a decoding sequence with no cached key of its own."""
    monkeypatch.setattr("tokenmill.runner.sharing.MIN_SAVING", 1)
    prompts = random_prompts([128, 140])
    assert_as_transformers(load_oracle(tiny_llama), make_llm(tiny_llama).beam_search(prompts, ENDLESS), prompts)


def tokens_of(outputs):
    return [[each.tokens for each in output.sequences] for output in outputs]


@pytest.mark.parametrize("length_penalty", [1.0, 3.0])
def test_stop_tokens_and_lengths_are_scored_as_in_vllm(make_llm, tiny_llama, length_penalty):
    oracle, token_ids, stops = load_oracle(tiny_llama), PROMPTS[1]["prompt_token_ids"], {2, *range(40, 60)}
    params = SamplingParams(
        **{"use_beam_search": True, "n": 3, "best_of": 4, "temperature": 0, "length_penalty": length_penalty},
        **{"max_tokens": 10, "stop_token_ids": list(stops), "logprobs": 1, "prompt_logprobs": 0},
    )
    (output,) = make_llm(tiny_llama, logprobs_mode="raw_logits").generate(token_ids, params, use_tqdm=False)

    def logprobs_after(sequences):
        return [oracle_logits(oracle, each)[-1].log_softmax(-1).tolist() for each in sequences]

    expected = plain_search(logprobs_after, token_ids, 4, 10, stops, length_penalty)[:3]
    found = [(each.token_ids, each.cumulative_logprob) for each in output.outputs]
    assert found == [(tokens, pytest.approx(logprob, abs=1e-3)) for tokens, logprob in expected]
    for each in output.outputs:
        assert each.finish_reason == ("stop" if each.token_ids[-1] in stops else "length")
        assert all(token in at and len(at) <= 2 for token, at in zip(each.token_ids, each.logprobs, strict=True))
    assert len(output.prompt_logprobs) == len(token_ids)


def test_each_prompt_searches_with_its_own_adapter(make_llm, tiny_llama, tmp_path):
    tuned, request = write_adapter(tiny_llama, tmp_path), LoRARequest("tuned", 1, str(tmp_path))
    llm, prompts = make_llm(tiny_llama, enable_lora=True), PROMPTS[:1] * 3
    first, base, last = llm.beam_search(prompts, ENDLESS, [request, None, request], concurrency_limit=2)
    assert_as_transformers(tuned, [first], prompts[:1])
    assert tokens_of([last]) == tokens_of([first]) != tokens_of([base]) and last.sequences[0].lora_request is request


def test_beams_after_an_image_have_the_logprobs_of_the_same_tokens_alone(make_llm, tmp_path):
    llm = make_llm(Seeing("qwen3_5", tmp_path).folder, skip_tokenizer_init=False)
    given = prompt("What is in <boi><image><eoi>?", photos()[0])
    (output,) = llm.beam_search([given], BeamSearchParams(3, 6, ignore_eos=True))
    before = llm.get_tokenizer().encode(given["prompt"])
    for beam in output.sequences:
        new = beam.tokens[-6:]
        forced = SamplingParams(max_tokens=1, allowed_token_ids=new[-1:], logprobs=0)
        (alone,) = llm.generate(given | {"prompt_token_ids": before + new[:-1]}, forced, use_tqdm=False)
        assert alone.outputs[0].cumulative_logprob == pytest.approx(beam.logprobs[-1][new[-1]].logprob, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16])
def test_rows_are_copied_as_if_one_by_one(device, dtype):
    rows = torch.arange(6.0, device=device)[:, None].repeat(1, 32).to(dtype)
    copies.copy_rows([rows], [(0, 1), (2, 3), (4, 2), (5, 1)])
    assert rows.float().mean(1).tolist() == [0, 5, 4, 2, 4, 5]


def test_a_multi_token_head_changes_no_beam(make_llm, tmp_path):
    WithHead("qwen3_5_text", tmp_path)
    llm = make_llm(tmp_path, speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    assert tokens_of(llm.beam_search(PROMPTS, ENDLESS)) == tokens_of(make_llm(tmp_path).beam_search(PROMPTS, ENDLESS))


def test_every_rank_makes_the_copies(make_ranks, make_llm, tiny_llama):  # noqa: F811
    outputs = make_ranks(tiny_llama, shards=2, stages=2).beam_search(PROMPTS, ENDLESS)
    assert tokens_of(outputs) == tokens_of(make_llm(tiny_llama).beam_search(PROMPTS, ENDLESS))
