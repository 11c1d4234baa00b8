"""Random requests for the four routes that generate. Each is greedy, seeded or a search, so it has one right answer."""

import json
import random
from dataclasses import dataclass, field

CONTEXT = 1024
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
WORDS = ["the", "quick", "brown", "fox", "café", "naïve", "日本語", "🙂", "future", "is", "bright", "12", "add", "\n"]
TOKEN_IDS = range(3, 300)  # in any vocabulary
NUM_PREFIXES = 8


@dataclass
class Question:
    path: str
    body: dict
    features: set[str] = field(default_factory=set)
    schema: dict | None = None  # of its text, or of its calls' arguments


class Questions:
    """No token is shorter than a byte, so each prompt fits in CONTEXT whatever the tokenizer."""

    def __init__(self, seed: int, *, can_think: bool) -> None:
        rng = random.Random(seed)
        self._prefixes = [_text(rng, rng.randint(30, 400)) for _ in range(NUM_PREFIXES)]
        self._can_think = can_think

    def good(self, rng: random.Random) -> Question:
        path = rng.choices([COMPLETIONS, CHAT, RESPONSES, MESSAGES], [4, 3, 1.5, 1.5])[0]
        question = Question(path, {"stream": rng.random() < 0.5}, {path})
        body, length = question.body, rng.choice([1, 4, 16, 16, 40, 40, 100, 300])
        body[{RESPONSES: "max_output_tokens"}.get(path, "max_tokens")] = length
        question.features.add("streamed" if body["stream"] else "whole")
        (self._add_prompt if path == COMPLETIONS else self._add_conversation)(rng, question)
        if path in (COMPLETIONS, CHAT) and "thinking" not in question.features and rng.random() < 0.06:
            body |= {"use_beam_search": True, "n": rng.randint(2, 4), "max_tokens": min(length, 40)}
            question.features.add("beam search")
            return question
        _add_sampling(rng, question)
        if rng.random() < 0.2:
            _add_schema(rng, question)
        elif path != COMPLETIONS and rng.random() < 0.25:
            _add_tools(rng, question)
        else:
            _add_rules(rng, question)
        return question

    def bad(self, rng: random.Random) -> tuple[str, object]:
        """A path and a body that must be refused."""
        question = self.good(rng)
        path, body = question.path, question.body
        body.pop("tool_choice", None)  # a forced call would make a format moot
        whole, too_long = json.dumps(body).encode(), "x 1 " * CONTEXT
        spoilers = [
            {"model": "no such model"},
            {"temperature": -1},
            {"top_p": float("nan")},
            {"seed": 2**70},
            {"stream": [[]]},
            {"logit_bias": {"99999999": 1}},
            {"stop_token_ids": [-1]},
            {"structured_outputs": {"regex": "(("}},
            {"structured_outputs": {"json": {"type": "no such type"}}},
            {"prompt": too_long, "input": too_long, "messages": [{"role": "user", "content": too_long}]},
            {"prompt": "\ud800", "input": "\ud800", "messages": [{"role": "user", "content": "\ud800"}]},
            {"prompt": [], "input": 7, "messages": []},
        ]
        others = [whole[: rng.randrange(len(whole))], b"[" * 5000, rng.randbytes(200)]
        return rng.choice([*((path, each) for each in [*(body | each for each in spoilers), *others]), ("/v1", body)])

    def _prompt(self, rng: random.Random) -> str:
        prefix = rng.choice(self._prefixes) if rng.random() < 0.6 else ""
        return prefix + _text(rng, rng.choice([1, 1, 10, 40, 250]))

    def _add_prompt(self, rng: random.Random, question: Question) -> None:
        kind = rng.choices(["text", "token ids", "several prompts"], [7, 2, 1])[0]
        if kind == "token ids":
            prompt = rng.choices(TOKEN_IDS[: rng.choice([2, None])], k=rng.choice([1, 15, 16, 17, 200, CONTEXT - 1]))
        else:
            prompt = self._prompt(rng) if kind == "text" else [self._prompt(rng) for _ in range(3)]
        question.body |= {"prompt": prompt, "return_token_ids": True}
        question.features.add(kind)

    def _add_conversation(self, rng: random.Random, question: Question) -> None:
        texts = [self._prompt(rng), _text(rng, 20), _text(rng, 20)][: rng.choice([1, 3])]
        turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        question.body |= {"input": turns, "store": False} if question.path == RESPONSES else {"messages": turns}
        if self._can_think and rng.random() < 0.15:
            question.body |= {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 5}
            question.features.add("thinking")


def _text(rng: random.Random, num_bytes: int) -> str:
    return " ".join(rng.choices(WORDS, k=num_bytes)).encode()[:num_bytes].decode(errors="ignore") + "."


def _add_sampling(rng: random.Random, question: Question) -> None:
    body, path = question.body, question.path
    choices = {"priority": {"priority": rng.randint(-1, 1)}, "salt": {"cache_salt": rng.choice("ab")}}
    if rng.random() < 0.4:
        body["temperature"] = 0
        question.features.add("greedy")
    else:
        body |= {"temperature": rng.choice([0.5, 1]), "seed": rng.randrange(2**31)}
        body |= rng.choice([{}, {"top_p": 0.8}, {"top_k": 20}, {"min_p": 0.1}])
        question.features.add("seeded")
        if path in (COMPLETIONS, CHAT):
            choices["n>1"] = {"n": rng.randint(2, 4)}
    if path == COMPLETIONS:
        choices |= {"logprobs": {"logprobs": rng.randint(0, 3)}, "echo": {"echo": True}}
    elif path == CHAT:
        choices["logprobs"] = {"logprobs": True, "top_logprobs": rng.randint(0, 3)}
    _add_some(rng, question, choices)


def _add_rules(rng: random.Random, question: Question) -> None:
    stops = [rng.choice("aeiou") + rng.choice(["", " ", "t"]) for _ in range(rng.randint(1, 4))]
    choices = {
        "stop strings": {"stop_sequences" if question.path == MESSAGES else "stop": stops},
        "penalties": {"repetition_penalty": 1.2, "frequency_penalty": 0.3},
        "bad words": {"bad_words": rng.sample(WORDS[:6], 3)},
        "biases": {"logit_bias": {str(each): 3 for each in rng.sample(TOKEN_IDS, rng.choice([3, 280]))}},
        "ignore_eos": {"ignore_eos": True},
    }
    _add_some(rng, question, choices)


def _add_some(rng: random.Random, question: Question, choices: dict[str, dict]) -> None:
    for feature, fields in choices.items():
        if rng.random() < 0.2:
            question.body |= fields
            question.features.add(feature)


def _schema(rng: random.Random) -> dict:
    """Half of them are new to the server, whose caches of grammars must stay bounded."""
    return schema_up_to(rng.choice([9, rng.randrange(10**6)]))


def schema_up_to(highest: int) -> dict:
    properties = {"a": {"type": "integer", "minimum": 0, "maximum": highest}, "b": {"type": "string", "maxLength": 4}}
    return {"type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": False}


def _add_schema(rng: random.Random, question: Question) -> None:
    schema = question.schema = _schema(rng)
    named = {"name": "pair", "schema": schema}
    question.body |= {
        COMPLETIONS: {"structured_outputs": {"json": schema}, "echo": False},
        CHAT: {"response_format": {"type": "json_schema", "json_schema": named}},
        RESPONSES: {"text": {"format": {"type": "json_schema", **named}}},
        MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
    }[question.path]
    question.features.add("schema")


def _add_tools(rng: random.Random, question: Question) -> None:
    schema, is_forced = _schema(rng), rng.random() < 0.7
    if question.path == MESSAGES:
        tool, choice = {"name": "add", "input_schema": schema}, {"type": "any" if is_forced else "auto"}
    else:
        function, choice = {"name": "add", "parameters": schema}, "required" if is_forced else "auto"
        tool = {"type": "function"} | ({"function": function} if question.path == CHAT else function)
    question.body |= {"tools": [tool], "tool_choice": choice}
    question.schema = schema if is_forced else None
    question.features.add("tools")
