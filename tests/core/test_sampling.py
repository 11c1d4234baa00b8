"""Draws and logit edits against transformers' logits and its own processors."""

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from tests.core.oracle import all_tokens, errors_against, load_oracle, oracle_logits, random_prompts
from tokenmill import SamplingParams

EOS = 2
NUM_DRAWS = 3000


@pytest.fixture(scope="module")
def oracle(tiny_llama):
    return load_oracle(tiny_llama)


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.6, "top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"temperature": 1.7, "top_k": 12}, [TopKLogitsWarper(12)]),
        (
            {"temperature": 1.2, "min_p": 0.1, "top_k": 30, "top_p": 0.7},
            [MinPLogitsWarper(0.1), TopKLogitsWarper(30), TopPLogitsWarper(0.7)],
        ),
    ],
)
def test_draws_follow_the_filtered_distribution(make_llm, tiny_llama, oracle, settings, warpers):
    (prompt,) = random_prompts([1])
    scores = oracle_logits(oracle, prompt["prompt_token_ids"])[-1:] / settings["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0) * NUM_DRAWS

    params = SamplingParams(n=NUM_DRAWS, max_tokens=1, seed=0, ignore_eos=True, **settings)
    (output,) = make_llm(tiny_llama, max_num_seqs=256).generate(prompt, params, use_tqdm=False)
    counts = torch.tensor([choice.token_ids[0] for choice in output.outputs]).bincount(minlength=len(expected)).double()
    assert counts[expected == 0].sum() == 0
    rare = expected < 5  # pooled with the likeliest, as the test needs full bins
    for each in (counts, expected):
        each[expected.argmax()] += each[rare].sum()
    assert chisquare(counts[~rare], expected[~rare]).pvalue > 1e-3


def test_the_noise_at_one_position_says_nothing_about_the_next(make_llm, tiny_llama):
    params = SamplingParams(n=8, max_tokens=250, temperature=1000, allowed_token_ids=[10, 11, 12, 13], seed=0)
    (output,) = make_llm(tiny_llama).generate(random_prompts([1]), params, use_tqdm=False)
    tokens = torch.tensor([choice.token_ids for choice in output.outputs]) - 10
    for first, second in [(tokens[:, :-1], tokens[:, 1:]), (tokens[:-1], tokens[1:])]:  # positions, then choices
        assert chi2_contingency((4 * first + second).flatten().bincount().view(4, 4)).pvalue > 1e-3


def edited(logits, prompt, output, params):
    if params.allowed_token_ids:
        logits = logits.where(torch.isin(torch.arange(len(logits)), torch.tensor(params.allowed_token_ids)), -torch.inf)
    for token_id, bias in (params.logit_bias or {}).items():
        logits[token_id] += bias
    if len(output) < params.min_tokens:
        logits[[EOS, *(params.stop_token_ids or [])]] = -torch.inf
    logits = RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(
        torch.tensor([prompt + output]), logits[None]
    )[0]
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=len(logits))
    return logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)


EDITS = [
    {},
    {"allowed_token_ids": [7, 300, 41]},
    {"logit_bias": {5: 4.0, 6: 4.5, 7: -100}},
    {"logit_bias": {EOS: 50, 8: 40}, "min_tokens": 5, "stop_token_ids": [8]},
    {"repetition_penalty": 0.4},
    {"allowed_token_ids": [7, 8, 9], "frequency_penalty": 0.7},
    {"presence_penalty": -2},
    {"allowed_token_ids": list(range(60, 331)), "logit_bias": {5: 100, 70: 3.0}, "repetition_penalty": 1.5},
    {"logit_bias": {token: token % 7 - 3.0 for token in range(3, 300)}},
    {
        "allowed_token_ids": list(range(3, 9)),
        "logit_bias": {3: 3.0, 4: -3.0, 100: 100},
        "repetition_penalty": 1.8,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.9,
    },
]


@pytest.mark.parametrize("overlap", [False, True])
def test_edits_apply_in_order_and_leave_logprobs_raw(make_llm, tiny_llama, oracle, overlap):
    all_params = [SamplingParams(temperature=0, max_tokens=20, logprobs=1, **settings) for settings in EDITS]
    llm = make_llm(tiny_llama, async_scheduling=overlap, max_num_batched_tokens=30, num_gpu_blocks_override=10)
    outputs = llm.generate(random_prompts(range(9, 9 + len(EDITS))), all_params, use_tqdm=False)
    for output, params in zip(outputs, all_params, strict=True):
        prompt, generated = list(output.prompt_token_ids), list(output.outputs[0].token_ids)
        logits = oracle_logits(oracle, all_tokens(output))[len(prompt) - 1 : -1]
        assert generated == [edited(row, prompt, generated[:i], params).argmax() for i, row in enumerate(logits)]
    assert len(outputs[3].outputs[0].token_ids) == 6
    assert errors_against(oracle, outputs).max() < 1e-3


def test_ranks_and_the_whole_vocabulary(make_llm, tiny_llama, oracle):
    all_params = [SamplingParams(max_tokens=4, logprobs=count, prompt_logprobs=count, seed=0) for count in (0, 2, -1)]
    outputs = make_llm(tiny_llama, max_logprobs=-1).generate(random_prompts([6] * 3), all_params, use_tqdm=False)
    for output, count in zip(outputs, (0, 2, oracle.config.vocab_size), strict=True):
        token_ids = all_tokens(output)
        rankings = oracle_logits(oracle, token_ids).argsort(descending=True).tolist()
        for index, entries in enumerate([*output.prompt_logprobs[1:], *output.outputs[0].logprobs]):
            ranks = {
                token: rankings[index].index(token) + 1 for token in [token_ids[index + 1], *rankings[index][:count]]
            }
            assert {token: entry.rank for token, entry in entries.items()} == ranks


def test_a_long_prompt_is_scored_a_few_rows_at_a_time(make_llm, tiny_llama, oracle, monkeypatch):
    monkeypatch.setattr("tokenmill.runner.scores.MAX_LOGITS", 3 * oracle.config.vocab_size)
    params = SamplingParams(max_tokens=2, logprobs=1, prompt_logprobs=1)
    outputs = make_llm(tiny_llama).generate(random_prompts([50, 7, 8, 9]), params, use_tqdm=False)
    assert [len(output.prompt_logprobs) for output in outputs] == [50, 7, 8, 9]
    assert errors_against(oracle, outputs).max() < 1e-3
