"""/v1/completions through the real client. The stand-in repeats each prompt, and gives token i the logprob -i."""

import pytest

TEXT = "The quick brown fox"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this whole route


def ids_of(server, text):
    return server.ask("/tokenize", {"prompt": text}).json()["tokens"]


def test_a_reply_has_openais_shape(client, server):
    count = len(ids_of(server, TEXT))
    reply = client.completions.create(model="polly", prompt=TEXT, max_tokens=count)
    assert (reply.object, reply.model, reply.id[:5]) == ("text_completion", "parrot", "cmpl-")
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == [(0, TEXT, "length")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        count,
        count,
        2 * count,
    )


@pytest.mark.parametrize(("fields", "expected"), [({}, 16), ({"max_tokens": None}, 16), ({"max_tokens": 256}, 253)])
def test_max_tokens_defaults_to_16_and_is_clamped_to_the_context(server, fields, expected):
    reply = server.ask("/v1/completions", {"prompt": [70, 71, 72]} | fields).json()
    assert reply["usage"]["completion_tokens"] == expected


@pytest.mark.parametrize("prompt", [["a", "b"], [[0, 69], [0, 70]], ["a", [0, 70]]])
def test_choices_are_numbered_by_prompt_and_then_by_n(client, prompt):
    reply = client.completions.create(model="parrot", prompt=prompt, n=3, max_tokens=2)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate("aaabbb"))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 12)


def test_stops_give_their_reason(client, server):
    def ending(prompt, **extra):
        (choice,) = client.completions.create(model="parrot", prompt=prompt, max_tokens=40, extra_body=extra).choices
        return choice.text, choice.finish_reason, choice.stop_reason

    assert ending(TEXT, stop=["fox", "brown"]) == ("The quick ", "stop", "brown")
    assert ending(TEXT, stop="brown", include_stop_str_in_output=True) == ("The quick brown", "stop", "brown")
    assert ending([69, 1]) == ("a", "stop", None)
    assert ending([69, 70], stop_token_ids=[70]) == ("a", "stop", 70)
    assert ending([69, 1], ignore_eos=True, skip_special_tokens=False) == ("a</s>" * 20, "length", None)
    assert ending([69], stop="") == ("a" * 40, "length", None)


def test_logprobs_list_the_token_and_the_likeliest(client):
    scores = client.completions.create(model="parrot", prompt=[69, 70], max_tokens=2, logprobs=2).choices[0].logprobs
    assert (scores.tokens, scores.token_logprobs, scores.text_offset) == (["a", "b"], [-69, -70], [0, 1])
    assert scores.top_logprobs == [{"<s>": -9999, "</s>": -1, "a": -69}, {"<s>": -9999, "</s>": -1, "b": -70}]


@pytest.mark.parametrize("max_tokens", [0, 5])
@pytest.mark.parametrize("stream", [False, True])
def test_echo_scores_the_prompt_in_every_choice(client, server, max_tokens, stream):
    token_ids = ids_of(server, TEXT)
    reply = client.completions.create(
        model="parrot", prompt=TEXT, echo=True, logprobs=0, max_tokens=max_tokens, n=2, stream=stream
    )
    pieces = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices]
    for index in range(2):
        own = [piece for piece in pieces if piece.index == index]
        text = "".join(piece.text for piece in own)
        tokens, logprobs, offsets = (
            [each for piece in own for each in getattr(piece.logprobs, name)]
            for name in ("tokens", "token_logprobs", "text_offset")
        )
        assert text.startswith(TEXT) and (text == TEXT) == (max_tokens == 0)
        assert logprobs == [None, *(-each or -9999 for each in token_ids[1:] + token_ids[:max_tokens])]
        assert all(text.startswith(token, at) for token, at in zip(tokens, offsets, strict=True) if token != "<s>")
        assert own[-1].finish_reason == "length"


def test_offsets_count_a_split_character_once(client):
    reply = client.completions.create(model="parrot", prompt="a🙂b", echo=True, logprobs=0, max_tokens=0)
    assert reply.choices[0].logprobs.text_offset == [0, 0, 1, 1, 1, 1, 2]
    assert reply.usage.completion_tokens == 0


def test_vllms_extra_fields(server):
    body = {"prompt": "ab", "max_tokens": 2, "logprobs": 0, "prompt_logprobs": 1, "request_id": "mine"}
    extras = {"return_token_ids": True, "return_tokens_as_token_ids": True, "add_special_tokens": False}
    reply = server.ask("/v1/completions", body | extras | {"a_field_of_the_future": 1}).json()
    (choice,) = reply["choices"]
    assert reply["id"] == "cmpl-mine"
    assert choice["token_ids"] == choice["prompt_token_ids"] == [69, 70]
    assert choice["logprobs"]["tokens"] == ["token_id:69", "token_id:70"]
    assert choice["prompt_logprobs"] == [
        None,
        {
            "70": {"logprob": -70, "rank": 71, "decoded_token": "b"},
            "0": {"logprob": -9999, "rank": 1, "decoded_token": "<s>"},
        },
    ]


def test_a_prompt_is_cut_only_when_asked(server):
    body = {"prompt": [69] * 300 + [70, 71], "max_tokens": 2, "echo": True}
    assert server.ask("/v1/completions", body).status == 400
    assert server.ask("/v1/completions", body | {"truncate_prompt_tokens": 2}).json()["choices"][0]["text"] == "bcbc"


def test_usage_in_a_stream(server):
    def usages(**options):
        body = {"prompt": [69, 70], "max_tokens": 3, "stream": True, "stream_options": options}
        return [(len(each["choices"]), each.get("usage")) for each in server.ask("/v1/completions", body).events()]

    total = {"prompt_tokens": 2, "completion_tokens": 3, "total_tokens": 5, "prompt_tokens_details": None}
    assert set(usages()) == {(1, None)}
    *chunks, last = usages(include_usage=True)
    assert set(chunks) == {(1, None)} and last == (0, total)
    *chunks, last = usages(include_usage=True, continuous_usage_stats=True)
    assert all(usage for _, usage in chunks) and chunks[-1] == (1, total)


def test_the_servers_switches_change_every_reply(start_server):
    server = start_server(
        "--enable-prompt-tokens-details", "--enable-force-include-usage", "--return-tokens-as-token-ids"
    )

    def events(**fields):
        return server.ask("/v1/completions", {"prompt": [69] * 40, "logprobs": 0, "stream": True} | fields).events()

    assert events()[0]["choices"][0]["logprobs"]["tokens"][0] == "token_id:69"
    assert events()[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}
    assert events(cache_salt="another tenant")[-1]["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_with_no_tokenizer_ids_go_in_and_out(start_server):
    server = start_server("--skip-tokenizer-init")
    reply = server.ask("/v1/completions", {"prompt": [7, 8], "max_tokens": 3, "return_token_ids": True}).json()
    assert reply["choices"][0]["token_ids"] == [7, 8, 7]
    for path, body in [
        ("/v1/completions", {"prompt": "text"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "text"}]}),
        ("/tokenize", {"prompt": "text"}),
    ]:
        answer = server.ask(path, body)
        assert answer.status == 400 and b"skip_tokenizer_init" in answer.body


@pytest.mark.parametrize(("side", "kept"), [(None, [71, 72]), ("left", [71, 72]), ("right", [69, 70])])
def test_truncation_cuts_the_side_that_is_named(server, side, kept):
    body = {"prompt": [69, 70, 71, 72], "truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert server.ask("/v1/completions", body).json()["choices"][0]["prompt_token_ids"] == kept
