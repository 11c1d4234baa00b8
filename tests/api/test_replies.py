"""From the engine's updates to outputs, whole and streamed."""

import random

import pytest

from tests.api.scripted import END_OF_TURN, EOS
from tokenmill import EngineArgs, SamplingParams
from tokenmill.api.local import LocalEngine
from tokenmill.api.prompts import PLAIN_TEXT
from tokenmill.logprobs import Logprob
from tokenmill.plan import NO_TOKEN

A, B, C = 69, 70, 71  # the ids of "a", "b" and "c"


@pytest.mark.parametrize("tokens_per_step", [1, 3])
@pytest.mark.parametrize(
    ("script", "fields", "text", "num_tokens", "finish_reason", "stop_reason"),
    [
        ([A, B, EOS], {}, "ab", 3, "stop", None),
        ([A, EOS], {"skip_special_tokens": False}, "a", 2, "stop", None),
        ([A, EOS], {"skip_special_tokens": False, "include_stop_str_in_output": True}, "a</s>", 2, "stop", None),
        ([A, END_OF_TURN], {}, "a", 2, "stop", END_OF_TURN),
        ([A, B, C], {"stop_token_ids": [B]}, "a", 2, "stop", B),
        ([A, B, C], {"stop_token_ids": [B], "include_stop_str_in_output": True}, "ab", 2, "stop", B),
        ([A, EOS, B], {"ignore_eos": True, "max_tokens": 3}, "ab", 3, "length", None),
        ([A, B, C, A], {"stop": ["abca", "bc"]}, "a", 3, "stop", "bc"),
        ([A, B, C, A], {"stop": "b", "include_stop_str_in_output": True}, "ab", 2, "stop", "b"),
        ([A, B, C], {"stop": "bc", "max_tokens": 3}, "a", 3, "stop", "bc"),
        ([A, B, C], {"stop": "bc", "max_tokens": 2}, "ab", 2, "length", None),
        ([A, B, EOS], {"stop": "bc"}, "ab", 3, "stop", None),
        ([A, B, A, B], {"stop": "b", "min_tokens": 2}, "aba", 4, "stop", "b"),
        ([A], {"stop": "lloa", "max_tokens": 1}, "a", 1, "length", None),  # the prompt is not searched
        ([A, EOS], {"detokenize": False}, "", 2, "stop", None),
    ],
)
def test_how_a_choice_ends(llm, engine, tokens_per_step, script, fields, text, num_tokens, finish_reason, stop_reason):
    engine.script, engine.tokens_per_step = lambda job: script, tokens_per_step
    (output,) = llm.generate("Hello", SamplingParams(logprobs=0, **fields))
    (choice,) = output.outputs
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (text, finish_reason, stop_reason)
    assert choice.token_ids == script[:num_tokens] == [next(iter(position)) for position in choice.logprobs]
    assert choice.cumulative_logprob == -sum(choice.token_ids)
    assert output.finished
    assert engine.num_steps <= num_tokens  # a stop string ends the engine's work too


def test_the_pieces_of_a_stream_join_to_the_whole_reply(model, engine):
    local, rng = LocalEngine(EngineArgs(model)), random.Random(0)

    def outputs(params, *, streaming, delta=False):
        taken = []
        requests = local.intake.admit(["Hello"], [params], [0], PLAIN_TEXT)
        local.run(requests, lambda reply: taken.extend(reply.take(delta=delta).outputs), streaming=streaming)
        return taken

    for _ in range(300):
        text = "".join(rng.choices(["a", "é", "🙂", " the", "\n"], k=10))
        stops = [text[start : start + rng.randint(1, 4)] + rng.choice(["", "a"]) for start in rng.sample(range(10), 2)]
        params = SamplingParams(
            stop=stops[: rng.randint(0, 2)],
            include_stop_str_in_output=rng.random() < 0.5,
            max_tokens=rng.randint(1, 30),
            logprobs=1,
        )
        engine.says(text)
        engine.tokens_per_step = 1
        (whole,) = outputs(params, streaming=False)
        assert text.startswith(whole.text.removesuffix("\ufffd") if whole.finish_reason == "length" else whole.text)

        engine.tokens_per_step = rng.randint(1, 4)
        pieces = outputs(params, streaming=True, delta=True)
        assert "".join(piece.text for piece in pieces) == whole.text
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert [position for piece in pieces for position in piece.logprobs] == whole.logprobs
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [whole.finish_reason]
        growing = outputs(params, streaming=True)
        assert growing[-1] == whole
        assert all(whole.text.startswith(each.text) for each in growing)


def test_choices_end_apart_and_outputs_keep_the_prompts_order(llm, engine):
    engine.script = lambda job: [A] * (5 - job.id) + [EOS]
    outputs = llm.generate(["x", "y"], SamplingParams(n=2))
    texts = [(output.prompt, choice.index, choice.text) for output in outputs for choice in output.outputs]
    assert texts == [("x", 0, "aaaaa"), ("x", 1, "aaaa"), ("y", 0, "aaa"), ("y", 1, "aa")]
    assert outputs[0].outputs[0].cumulative_logprob is outputs[0].outputs[0].logprobs is None
    metrics = outputs[0].metrics
    assert metrics.arrival_time <= metrics.first_token_time <= metrics.finished_time


def test_logprobs_hold_the_token_and_the_likeliest(llm, engine):
    (output,) = llm.generate([C, A, 1], SamplingParams(n=2, max_tokens=1, logprobs=1, prompt_logprobs=2))
    top = {0: Logprob(0, 1, "<s>"), 1: Logprob(-1, 2, "</s>")}
    assert output.prompt_logprobs == [None, {A: Logprob(-A, A + 1, "a")} | top, top]
    assert output.outputs[1].logprobs == [{B: Logprob(-B, B + 1, "b"), 0: top[0]}]
    assert [job.sampling.prompt_logprobs for job in engine.added] == [2, None]
    assert output.num_cached_tokens == 3
    assert llm.generate([A], SamplingParams(prompt_logprobs=0))[0].prompt_logprobs == [None]


def test_a_request_with_nan_logits_fails_alone(llm, engine, log_lines):
    engine.script = lambda job: [[A, NO_TOKEN], [B, EOS], [NO_TOKEN]][job.id]
    outputs = llm.generate(["x", "y", "z"], SamplingParams(prompt_logprobs=0))
    endings = [(output.outputs[0].text, output.outputs[0].finish_reason) for output in outputs]
    assert endings == [("a", "error"), ("b", "stop"), ("", "error")]
    (warning,) = log_lines
    assert "2 of 3 requests" in warning
    assert "dtype" in warning
