"""A model that writes in gpt-oss's channels, served with no parser named, through the real clients."""

import json

import openai
import pytest

from tests.api.scripted import write_model
from tests.server.agents import CONTEXT, NUMBERS
from tests.server.running import Server
from tests.server.stand_in import say
from tests.server.test_messages import client_of
from tests.server.test_tools import ADD, asking, both_ways
from tests.text import vocabularies
from tests.text.test_harmony import ANALYSIS, CALL_HEADERS, COMMENTARY, FINAL, NEXT, THOUGHT
from tokenmill.server.protocol.messages.signature import hidden_in

CALL = CALL_HEADERS[0].format("add") + ADD[1]
ANSWER = f"{THOUGHT}{FINAL}Three 🙂"
WAIT_AND_CALL = f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{CALL}<|call|>never written"
JSON = {"response_format": {"type": "json_object"}}


@pytest.fixture(scope="module")
def harmony_model(tmp_path_factory):
    """As gpt-oss's first revisions, it does not list <|call|> as an end token."""
    write_model(folder := tmp_path_factory.mktemp("harmony"))
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": CONTEXT}
    vocabularies.gpt_oss(folder)
    vocabularies.write_json(folder / "config.json", **config)
    vocabularies.write_json(folder / "generation_config.json", eos_token_id=[0, 1])
    return folder


@pytest.fixture(scope="module")
def server(harmony_model):
    with Server(harmony_model, "--served-model-name", "agent", environment={"STAND_IN_STEP_SECONDS": "0.0002"}) as each:
        yield each


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (ANSWER, {"tools": []}, ("Hm.", "Three 🙂", [], "stop")),
        (ANSWER, {"extra_body": {"include_reasoning": False}}, (None, "Three 🙂", [], "stop")),
        (WAIT_AND_CALL, {}, ("Hm.", "Wait.", [ADD], "tool_calls")),
        (WAIT_AND_CALL, {"extra_body": {"include_stop_str_in_output": True}}, ("Hm.", "Wait.", [ADD], "tool_calls")),
        (CALL_HEADERS[3].format("add") + ADD[1], {}, (None, None, [ADD], "tool_calls")),
        (THOUGHT + CALL[:-2], {}, ("Hm.", None, [("add", '{"a": 1, "b": ')], "length")),
        (ANSWER, {"max_tokens": 3}, (None, None, [], "length")),
        (ANSWER, {"stop": "end"}, ("Hm.", None, [], "stop")),
        (THOUGHT + CALL, {"tool_choice": "required"}, ("Hm.", None, [ADD], "tool_calls")),
        (CALL, {"tool_choice": {"type": "function", "function": {"name": "add"}}}, (None, None, [ADD], "stop")),
        (f"{THOUGHT}{FINAL}{{}}", JSON | {"tools": []}, ("Hm.", "{}", [], "stop")),
        ("<|channel|>final <|constrain|>json<|message|>{}", JSON, (None, "{}", [], "stop")),
        (f"{ANALYSIS}{NEXT}{FINAL}A", {"reasoning_effort": "none"}, (None, "A", [], "stop")),
    ],
)
def test_chat_replies_are_alike_whole_and_streamed(client, script, fields, expected):
    assert both_ways(client, asking(script, **fields)) == expected


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (ANSWER, {"tool_choice": "required"}),
        (ANSWER, JSON | {"tools": []}),
        ("{}", JSON | {"tools": []}),
        (ANSWER, {"reasoning_effort": "none"}),
    ],
)
def test_masks_forbid_what_was_not_asked_for(client, script, fields):
    """The stand-in fails a job whose script its mask forbids."""
    with pytest.raises(openai.InternalServerError):
        client.chat.completions.create(**asking(script, **fields))


def test_a_constraint_on_a_completion_heeds_the_channels_only_after_a_header(client):
    for ending, script in (("<|start|>assistant", f"{THOUGHT}{FINAL}{{}}"), ("", "{}")):
        reply = client.completions.create(model="agent", prompt=say(script) + ending, max_tokens=99, extra_body=JSON)
        assert reply.choices[0].text.endswith("{}")


def test_a_reply_goes_back_as_the_model_was_trained_to_read_it(client):
    request = asking(WAIT_AND_CALL, reasoning_effort="high")
    message = client.chat.completions.create(**request).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": say(ANSWER)}
    request["messages"] += [message, result]
    reply = client.chat.completions.create(**request, extra_body={"return_prompt_text": True})
    assert "Reasoning: high" in reply.prompt_text and f"{ANALYSIS}Hm.\n\nWait.<|end|>" in reply.prompt_text
    assert reply.prompt_text.endswith(f"<|start|>functions.add to=assistant{COMMENTARY}{say(ANSWER)}{NEXT}")
    assert reply.choices[0].message.content == "Three 🙂"


def test_responses_have_an_item_for_each_message(client, server):
    request = {"model": "agent", "tools": [{"type": "function", "name": "add", "parameters": NUMBERS}]}
    whole = client.responses.create(**request, input=say(WAIT_AND_CALL))
    with client.responses.stream(**request, input=say(WAIT_AND_CALL)) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, said, call = response.output
        assert (thought.content[0].text, said.content[0].text, (call.name, call.arguments)) == ("Hm.", "Wait.", ADD)
        tokens = server.ask("/tokenize", {"prompt": f"{ANALYSIS}Hm.<|end|>"}).json()
        assert response.usage.output_tokens_details.reasoning_tokens == tokens["count"]
    result = {"type": "function_call_output", "call_id": whole.output[2].call_id, "output": say(ANSWER)}
    assert client.responses.create(**request, input=[result], previous_response_id=whole.id).output_text == "Three 🙂"


def test_messages_have_a_block_for_each_message(server):
    question = {"role": "user", "content": say(WAIT_AND_CALL)}
    request = {"model": "agent", "max_tokens": 500, "tools": [{"name": "add", "input_schema": NUMBERS}]}
    with client_of(server) as client:
        whole = client.messages.create(**request, messages=[question])
        with client.messages.stream(**request, messages=[question]) as stream:
            streamed = stream.get_final_message()
        for reply in (whole, streamed):
            thought, said, call = reply.content
            assert (thought.thinking, said.text, call.input) == ("Hm.", "Wait.", {"a": 1, "b": 2})
            assert reply.stop_reason == "tool_use"
        result = {"type": "tool_result", "tool_use_id": whole.content[2].id, "content": say(" to<|end|>")}
        later = [{"role": "assistant", "content": whole.content}, {"role": "user", "content": [result]}]
        begun = {"role": "assistant", "content": "It comes"}
        assert [
            each.text for each in client.messages.create(**request, messages=[question, *later, begun]).content
        ] == [" to"]


def test_each_omitted_thought_is_in_its_own_block_alone(server):
    question = {"role": "user", "content": say(f"{THOUGHT}{COMMENTARY}Wait.{NEXT}{ANALYSIS}Ah.{NEXT}{FINAL}Three")}
    request = {"model": "agent", "max_tokens": 500, "thinking": {"type": "adaptive", "display": "omitted"}}
    with client_of(server) as client, client.messages.stream(**request, messages=[question]) as stream:
        assert [hidden_in(block.signature) for block in stream.get_final_message().content[::2]] == ["Hm.", "\nAh."]


def test_another_parser_is_refused_at_the_start(harmony_model):
    with Server(harmony_model, "--tool-call-parser", "hermes") as server:
        assert server.wait() != 0 and "--tool-call-parser openai" in server.log
