"""The four values of logprobs_mode, against transformers' logits and its own processors."""

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.core.oracle import all_tokens, load_oracle, oracle_logits, random_prompts
from tokenmill import SamplingParams
from tokenmill.kernels.operands import Draws
from tokenmill.runner import scores

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "top_k": 2},  # greedy switches the filters off
    {"temperature": 0.7},
    {"temperature": 0.6, "top_p": 0.8},
    {"temperature": 1.7, "top_k": 12, "logit_bias": {7: 5.0}},
    {"temperature": 1.2, "min_p": 0.1, "top_k": 30, "top_p": 0.7, "repetition_penalty": 1.3},
]
EVERYTHING = {"logprobs": -1, "prompt_logprobs": -1, "max_tokens": 5, "ignore_eos": True, "seed": 0}


def processed(logits, history, settings):
    logits = logits[None].clone()
    for token_id, bias in settings.get("logit_bias", {}).items():
        logits[0, token_id] += bias
    logits = RepetitionPenaltyLogitsProcessor(settings.get("repetition_penalty", 1.0))(torch.tensor([history]), logits)
    if settings["temperature"] == 0:
        return logits[0]
    logits = logits / settings["temperature"]
    for name, warper in (("min_p", MinPLogitsWarper), ("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper)):
        logits = warper(settings[name])(None, logits) if name in settings else logits
    return logits[0]


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("raw_logprobs", {}),
        ("raw_logits", {}),
        ("processed_logits", {}),
        ("processed_logprobs", {}),
        ("processed_logprobs", {"speculative_config": {"method": "draft_model", "num_speculative_tokens": 2}}),
    ],
)
def test_every_value_of_a_mixed_batch(make_llm, tiny_llama, monkeypatch, mode, options):
    monkeypatch.setattr(scores, "MAX_LOGITS", 16 * 331)  # filtered rows then go two at a time
    oracle = load_oracle(tiny_llama)
    options = {name: value | {"model": str(tiny_llama)} for name, value in options.items()}
    llm = make_llm(tiny_llama, logprobs_mode=mode, max_logprobs=-1, **options)
    params = [SamplingParams(**settings, **EVERYTHING) for settings in SETTINGS]
    outputs = llm.generate(random_prompts([6] * len(params)), params, use_tqdm=False)
    for settings, output in zip(SETTINGS, outputs, strict=True):
        tokens = all_tokens(output)
        logits = oracle_logits(oracle, tokens)
        for length, entries in enumerate([*output.prompt_logprobs[1:], *output.outputs[0].logprobs], start=1):
            expected = logits[length - 1]
            if mode.startswith("processed") and length >= len(output.prompt_token_ids):
                expected = processed(expected, tokens[:length], settings)
            expected = expected.log_softmax(0) if mode.endswith("logprobs") else expected
            reported = torch.tensor([entries[token_id].logprob for token_id in range(len(expected))])
            torch.testing.assert_close(reported, expected, atol=2e-3, rtol=0)
            assert entries[tokens[length]].rank == (reported > reported[tokens[length]]).sum() + 1


def test_a_token_that_a_sampler_let_past_the_edge_of_a_filter_has_a_finite_score():
    draws = Draws(*torch.tensor([[2.0], [1.0], [0.0]]), *torch.tensor([[1], [0], [0], [0]], dtype=torch.int32))
    kept = scores._processed(torch.tensor([[4.0, 2.0, 0.0]]), draws, torch.tensor([1]), is_filtered=True)
    assert kept.tolist() == [[2.0, 1.0, -torch.inf]]
