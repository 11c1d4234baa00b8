"""What a beam search accepts, and the shape of what it returns."""

import pytest

from tokenmill import SamplingParams
from tokenmill.beam_search import BeamSearchOutput
from tokenmill.entrypoints.generate.beam_search.utils import BeamSearchSequence
from tokenmill.errors import ValidationError
from tokenmill.sampling_params import BeamSearchParams, StructuredOutputsParams

REFUSED = {
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.1,
    "logit_bias": {1: 2},
    "allowed_token_ids": [1],
    "bad_words": ["a"],
    "structured_outputs": StructuredOutputsParams(regex="a"),
    "thinking_token_budget": 5,
    "min_tokens": 1,
    "stop": "a",
    "n": 257,
    "best_of": 1,
    "length_penalty": 1e9,
    "early_stopping": "soon",
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_search_cannot_honour_is_refused_by_name(name):
    with pytest.raises(ValidationError, match=name) as raised:
        SamplingParams(**{"use_beam_search": True, "n": 2, name: REFUSED[name]})
    assert raised.value.parameter == name


@pytest.mark.parametrize("changes", [{"beam_width": 0}, {"max_tokens": 0}, {"temperature": 0.5}, {"beam_widht": 2}])
def test_bad_beam_search_params_are_refused_by_name(changes):
    with pytest.raises(ValidationError) as raised:
        BeamSearchParams(**{"beam_width": 2, "max_tokens": 4} | changes)
    assert [raised.value.parameter] == list(changes)


def test_sequences_begin_with_the_prompt_and_keep_their_end_token(llm, engine):
    engine.says(" there")
    (output,) = llm.beam_search([{"prompt": "Hello"}], BeamSearchParams(beam_width=12, max_tokens=20))
    assert isinstance(output, BeamSearchOutput) and len(output.sequences) == 12
    best = output.sequences[0]
    assert isinstance(best, BeamSearchSequence) and best.finish_reason == "stop"
    assert best.text == engine.tokenizer.decode([0]) + "Hello there" + engine.tokenizer.decode([1])
    assert best.cum_logprob == -sum(best.tokens[-len(best.logprobs) :])
    with pytest.raises(ValidationError, match="BeamSearchParams, not an object of class SamplingParams"):
        llm.beam_search(["Hello"], SamplingParams())
