"""What reaches the engine, and what does not."""

import numpy as np
import pytest

from tests.api.scripted import BOS, CONTEXT, END_OF_TURN, EOS, VOCAB_SIZE
from tokenmill import LLM, SamplingParams
from tokenmill.errors import ValidationError
from tokenmill.lora.request import LoRARequest
from tokenmill.plan import LogitEdits


@pytest.fixture
def job(llm, engine):
    def job(prompt="Hello", **fields):
        llm.generate(prompt, SamplingParams(**fields))
        return engine.added[-1]

    return job


def test_every_form_of_prompt_is_read(llm):
    (text,) = llm.generate("Hello")
    ids = text.prompt_token_ids
    assert (text.prompt, ids[0]) == ("Hello", BOS)
    forms = [{"prompt": "Hello", "multi_modal_data": None}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    outputs = [*llm.generate(forms), *llm.generate(ids), *llm.generate(np.array([ids]))]
    outputs += [*llm.generate(prompt_token_ids=[ids]), *llm.generate("label", prompt_token_ids=ids)]
    assert [output.prompt_token_ids for output in outputs] == [ids] * 8
    assert [output.prompt for output in outputs] == ["Hello", *[None] * 6, "label"]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt_token_ids": []}, "empty"),
        ({}, "empty"),
        ([5] * CONTEXT, f"has {CONTEXT} tokens, but max_model_len is {CONTEXT}"),
        ([5, VOCAB_SIZE], "vocabulary ends at"),
        ([5, -1], "start at 0"),
        ([5, 2**70], "in the vocabulary, not"),
        ([5, 1.0], "integer token ids"),
        ([True], "integer token ids"),
        ("a\ud800", "lone surrogate"),
        (None, "prompt must be"),
        (b"bytes", "prompt must be"),
        ({"promt": "a"}, "Did you mean 'prompt'"),
        ({"role": "user", "content": "a"}, r"chat\(\)"),
        ([{"role": "user", "content": "a"}], r"chat\(\)"),
        ({"prompt": "a", "multi_modal_data": {"image": object()}}, "multi_modal_data is not supported"),
        ({"prompt": "a", "cache_salt": 5}, "cache_salt must be"),
    ],
)
def test_one_bad_prompt_refuses_the_call_before_any_is_queued(llm, engine, prompt, cause):
    with pytest.raises(ValidationError, match=rf"{cause}.*index 1"):
        llm.generate(["fine", prompt])
    assert engine.added == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("stop_token_ids", [VOCAB_SIZE]),
        ("allowed_token_ids", [VOCAB_SIZE]),
        ("logit_bias", {VOCAB_SIZE: 1}),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("temperature", float("nan")),
        ("max_tokens", 0),
    ],
)
def test_fields_are_checked_against_the_model_even_if_assigned_later(llm, name, value):
    params = SamplingParams()
    setattr(params, name, value)
    with pytest.raises(ValidationError) as caught:
        llm.generate("Hello", params)
    assert caught.value.parameter == name


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"sampling_params": [SamplingParams()]}, "1 entries for 2 prompts"),
        ({"sampling_params": {"temperature": 0}}, "must be a SamplingParams"),
        ({"sampling_params": SamplingParams(allowed_token_ids=[EOS], min_tokens=1)}, "bans every id"),
        ({"priority": [0, 0.5]}, "priority must be an integer"),
        ({"lora_request": [None, LoRARequest("a", 1, "path")]}, "enable_lora=True"),
        ({"tokenization_kwargs": {"padding": True}}, "'padding' is not supported"),
    ],
)
def test_bad_arguments_are_refused(llm, arguments, cause):
    with pytest.raises(ValidationError, match=cause):
        llm.generate(["a", "b"], **arguments)


def test_a_plain_request_keeps_to_the_fast_path(job):
    sampling = job(top_k=VOCAB_SIZE, logit_bias={5: 0}, stop=["x"], stop_token_ids=[9], bad_words=[]).sampling
    assert (sampling.edits, sampling.top_k) == (None, 0)


def test_edits_reach_the_engine(job, llm):
    edits = job(min_tokens=2, stop_token_ids=[9], bad_words=["fox"], frequency_penalty=1).sampling.edits
    words = sorted(tuple(llm.generate(word)[0].prompt_token_ids[1:]) for word in ("fox", " fox"))
    assert edits == LogitEdits(
        min_tokens=2, ending_token_ids=(EOS, END_OF_TURN, 9), bad_words=tuple(words), frequency_penalty=1
    )


def test_ignore_eos_leaves_the_requests_own_stop_ids(job):
    assert job(stop_token_ids=[9]).stop_token_ids == {EOS, END_OF_TURN, 9}
    assert job(stop_token_ids=[9], ignore_eos=True).stop_token_ids == {9}


def test_lengths_fit_the_context(job, llm):
    assert job([5] * (CONTEXT - 1), max_tokens=10**12).max_tokens == 1
    assert job([5] * 6, max_tokens=None).max_tokens == CONTEXT - 6
    assert job([5, 6, 7], truncate_prompt_tokens=2).prompt_token_ids == [6, 7]
    assert len(job([5] * 999, truncate_prompt_tokens=-1).prompt_token_ids) == CONTEXT - 1
    assert llm.generate([5, 6], tokenization_kwargs={"truncate_prompt_tokens": 1})[0].prompt_token_ids == [6]


def test_engine_arguments_bound_requests(model, engine):
    llm = LLM(model, max_logprobs=-1, max_model_len=64, override_generation_config={"max_new_tokens": 3})
    llm.generate({"prompt": "a", "cache_salt": "é"}, SamplingParams(logprobs=-1, max_tokens=9), priority=[-4])
    (job,) = engine.added
    assert (job.sampling.logprobs, job.max_tokens, job.priority) == (VOCAB_SIZE, 3, -4)
    assert (job.cache_salt, llm.llm_engine.model_config.max_model_len) == ("é".encode(), 64)


def test_the_generation_config_applies_only_without_params(llm, engine, job):
    llm.generate("Hello")
    assert engine.added[0].sampling.temperature == llm.get_default_sampling_params().temperature == 0.6
    assert job().sampling.temperature == 1


def test_seeds_differ_between_choices_and_repeat_between_runs(model, engine):
    def seeds(llm, **fields):
        llm.generate(["a", "a"], SamplingParams(n=2, **fields))
        return [job.sampling.seed for job in engine.added[-4:]]

    first, second = LLM(model), LLM(model)
    with pytest.raises(ValidationError):
        second.generate(["a", []])
    unseeded = seeds(first)
    assert seeds(second) == unseeded
    assert len({*unseeded, *seeds(first), *seeds(LLM(model, seed=1))}) == 12
    a, b, c, d = seeds(first, seed=7)
    assert a == c != b == d
    assert seeds(LLM(model, seed=1), seed=7) == [a, b, c, d]


def test_without_a_tokenizer_ids_work_and_text_is_refused(model, engine):
    llm = LLM(model, skip_tokenizer_init=True)
    (choice,) = llm.generate([5], SamplingParams(max_tokens=2, logprobs=0))[0].outputs
    assert (choice.text, choice.token_ids, choice.logprobs[0][70].decoded_token) == ("", [70, 70], None)
    for use in (
        llm.get_tokenizer,
        lambda: llm.generate("text"),
        lambda: llm.generate([5], SamplingParams(stop="x")),
        lambda: llm.chat([{"role": "user", "content": "a"}]),
    ):
        with pytest.raises(ValidationError, match="skip_tokenizer_init"):
            use()
