"""The requests that every engine is timed on: random token ids, decoded greedily with end-of-sequence ignored."""

import random

TOKEN_IDS = range(100, 30000)  # ordinary tokens in any common vocabulary


def single(prompt_tokens, new_tokens, seed=0):
    return [{"prompt_token_ids": random.Random(seed).choices(TOKEN_IDS, k=prompt_tokens), "max_tokens": new_tokens}]


def batch(count, prompt_range, new_range):
    rng = random.Random(0)
    lengths = [(rng.randint(*prompt_range), rng.randint(*new_range)) for _ in range(count)]
    return [{"prompt_token_ids": rng.choices(TOKEN_IDS, k=prompt), "max_tokens": new} for prompt, new in lengths]


def with_shared_prefix(requests, prefix_tokens):
    prefix = random.Random("prefix").choices(TOKEN_IDS, k=prefix_tokens)
    return [each | {"prompt_token_ids": prefix + each["prompt_token_ids"]} for each in requests]


def tool_results(conversations, turns, length_range):
    """For each turn, the tokens that each conversation gains after the model's last reply."""
    rng = random.Random("tools")
    return [[rng.choices(TOKEN_IDS, k=rng.randint(*length_range)) for _ in range(conversations)] for _ in range(turns)]


def next_turn(requests, replies, results):
    """As an agent sends it: everything so far, then the model's reply and a tool's result."""
    return [
        each | {"prompt_token_ids": each["prompt_token_ids"] + reply + result}
        for each, reply, result in zip(requests, replies, results, strict=True)
    ]


def sampled(requests, sampling):
    """With these arguments of SamplingParams in place of greedy decoding, if there are any."""
    return [each | {"sampling": sampling} for each in requests] if sampling else requests


def warm_up(requests):
    """The same prompt lengths with other tokens; a batch decodes an eighth as far."""
    rng = random.Random(1)
    return [
        {
            "prompt_token_ids": rng.choices(TOKEN_IDS, k=len(request["prompt_token_ids"])),
            "max_tokens": request["max_tokens"] if len(requests) == 1 else max(2, request["max_tokens"] // 8),
        }
        for request in requests
    ]


def with_other_tokens(requests, seed):
    """The same lengths, with prompts that no prefix cache has seen."""
    rng = random.Random(f"round {seed}")
    return [each | {"prompt_token_ids": rng.choices(TOKEN_IDS, k=len(each["prompt_token_ids"]))} for each in requests]


def new_tokens(requests):
    return sum(request["max_tokens"] for request in requests)
