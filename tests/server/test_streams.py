"""The pieces of a stream join to the whole reply."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.running import Server

# Few letters, so that stop strings nearly match often, and characters of one to four bytes, which are as many tokens.
LETTERS = "ab é日🙂"
STOPS = st.lists(st.text(LETTERS, min_size=1, max_size=4), max_size=3)
QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def paced(model):
    """Its steps are slow enough for tokens to come one in a chunk, though under load some merge."""
    with Server(model, environment={"STAND_IN_STEP_SECONDS": "0.0003"}) as server:
        yield server


def expected_text(prompt, count, stops, include):
    """By plain string operations: the prompt's bytes repeated, up to the stop string that ends first."""
    text = (prompt.encode() * count)[:count].decode(errors="replace")
    matches = [(text.index(stop) + len(stop), stop) for stop in stops if stop in text]
    end, stop = min(matches, key=lambda match: match[0], default=(len(text), ""))
    return text[: end if include else end - len(stop)]


def joined(events):
    """Each choice's pieces as one: text and lists are joined, and of other values only one piece may have any."""

    def add(whole, piece):
        for name, value in piece.items():
            if isinstance(value, dict):
                whole[name] = whole.get(name) or {}
                add(whole[name], value)
            elif name == "index" or whole.get(name) is None:
                whole[name] = value
            elif value is not None:
                assert name in ("text", "content") or isinstance(value, list), name
                whole[name] += value

    choices = defaultdict(dict)
    for event in events:
        for piece in event["choices"]:
            assert choices[piece["index"]].get("finish_reason") is None
            add(choices[piece["index"]], piece)
    return [choices[index] for index in sorted(choices)]


def both_ways(server, path, body):
    whole = server.ask(path, body).json()
    events = server.ask(path, body | {"stream": True, "stream_options": {"include_usage": True}}).events()
    assert events[-1]["usage"] == whole["usage"]
    return whole["choices"], joined(events)


@QUICK
@given(
    prompts=st.lists(st.text("xz日🙂", min_size=1, max_size=6), min_size=1, max_size=2),
    stops=st.lists(st.text("xz日🙂", min_size=1, max_size=4), max_size=3),
    count=st.integers(1, 30),
    include=st.booleans(),
    echo=st.booleans(),
    n=st.integers(1, 2),
)
def test_completions(paced, prompts, stops, count, include, echo, n):
    body = {"prompt": prompts, "max_tokens": count, "stop": stops, "include_stop_str_in_output": include, "n": n}
    extras = {"echo": echo, "logprobs": 1, "return_token_ids": True, "add_special_tokens": False}
    whole, streamed = both_ways(paced, "/v1/completions", body | extras)
    assert streamed == whole
    expected = [prompt * echo + expected_text(prompt, count, stops, include) for prompt in prompts for _ in range(n)]
    assert [choice["text"] for choice in whole] == expected


@QUICK
@given(
    content=st.text(LETTERS, max_size=8),
    stops=STOPS,
    count=st.integers(1, 30),
    minimum=st.integers(0, 12),
    include=st.booleans(),
    n=st.integers(1, 2),
)
def test_chat(paced, content, stops, count, minimum, include, n):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": count, "min_tokens": min(minimum, count)}
    extras = {"stop": stops, "include_stop_str_in_output": include, "n": n, "logprobs": True, "return_token_ids": True}
    whole, streamed = both_ways(paced, "/v1/chat/completions", body | extras)
    for choice in streamed:
        choice["message"] = choice.pop("delta") | {"refusal": None, "tool_calls": []}
    assert streamed == whole
