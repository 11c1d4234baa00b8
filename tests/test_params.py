import inspect
import math
import pickle

import numpy as np
import pytest

from tokenmill import SamplingParams
from tokenmill.errors import ValidationError

BAD_VALUES = {
    "n": [0, 1.0, True, "2", 16385, None],
    "temperature": [-1, math.nan, math.inf, "0.5", True, 10**400],
    "top_p": [0, 1.1, math.nan],
    "top_k": [-2, 5.0, 2**64],
    "min_p": [-0.1, 2],
    "seed": [2**64, -(10**5000), 0.5],
    "presence_penalty": [2.1, math.nan],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0, 1e-300, math.inf],
    "logit_bias": [[1], {-1: 1}, {1.5: 1}, {"one": 1}, {1: math.nan}, {1: math.inf}, {2**40: 1}],
    "allowed_token_ids": [[], [-1], [True], 5],
    "bad_words": ["word", [""], [" "], [1], ["\ud800"]],
    "max_tokens": [0, 1.5, 2**63],
    "min_tokens": [-1, 17],
    "stop": ["", [""], [None], 5, ["\udfff"], ["x"] * 1025, "x" * 4097],
    "stop_token_ids": [[2**31], ["1"], "1"],
    "ignore_eos": ["false", None],
    "logprobs": [-2, 1.0],
    "prompt_logprobs": [-2],
    "output_kind": ["DELTA"],
    "truncate_prompt_tokens": [0, -2],
    "best_of": [2],
    "structured_outputs": [object()],
    "guided_decoding": [["a"]],
    "logits_processors": [[print]],
    "extra_args": [{"a": 1}],
    "use_beam_search": ["yes"],
    "length_penalty": [2.0],
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_is_refused_in_a_line_that_names_the_field(name):
    for value in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=rf"\A{name} [^\n]*\.\Z") as caught:
            SamplingParams(**{name: value})
        assert caught.value.parameter == name


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "Did you mean 'temperature'"),
        ({"max_new_tokens": 5}, "Did you mean 'max_tokens'"),
        ({"n": 2, "temperature": 0}, "n must be 1 at temperature 0"),
        ({"stop": "x", "detokenize": False}, "detokenize is False"),
    ],
)
def test_slips_get_a_remedy(fields, message):
    with pytest.raises(ValidationError, match=message):
        SamplingParams(**fields)


def test_the_signature_lists_the_fields():
    assert inspect.signature(SamplingParams).parameters["max_tokens"].default == 16


def test_a_misspelt_assignment_fails():
    with pytest.raises(AttributeError, match="max_token"):
        SamplingParams().max_token = 5


def test_values_are_normalised_as_in_vllm():
    greedy = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.1, seed=-1, stop="x", logprobs=True)
    assert greedy == SamplingParams(temperature=0, stop=["x"], stop_token_ids=[], logprobs=1)
    assert SamplingParams(temperature=1e-4).temperature == 0.01
    assert SamplingParams(n=2, best_of=2, use_beam_search=False, logits_processors=[]).n == 2


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        max_tokens=np.int64(3), top_p=np.float32(0.5), ignore_eos=np.True_, stop_token_ids=np.array([7])
    )
    values = [params.max_tokens, params.top_p, params.ignore_eos, *params.stop_token_ids]
    assert [(type(value), value) for value in values] == [(int, 3), (float, 0.5), (bool, True), (int, 7)]


def test_from_optional_reads_an_apis_fields():
    params = SamplingParams.from_optional(temperature=None, n=None, max_tokens=None, logit_bias={"5": -1000})
    assert params == SamplingParams(max_tokens=None, logit_bias={5: -100})


def test_copies_are_equal_and_independent():
    params = SamplingParams(stop=["a"], logit_bias={1: -math.inf})
    clone = params.clone()
    assert clone == params == pickle.loads(pickle.dumps(params))
    clone.stop.append("b")
    assert params.stop == ["a"]
