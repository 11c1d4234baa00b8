"""Gemma 4's thinking and calls, recognised from a template that has the ways of its own."""

import json

import openai
import pytest
from tokenizers import Tokenizer

from tests.server.agents import NUMBERS, write_agent_model
from tests.server.running import Server
from tests.server.stand_in import say

MARKERS = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
# As the real one, it makes one turn of the model's messages, and puts a message's text after its calls' results.
TEMPLATE = """\
{% for tool in tools or () %}declaration:{{ tool.function.name }}{% endfor %}
{% for m in messages if m.role != "tool" %}
{% if m.role == "user" %}<|im_start|>{{ m.content }}<|im_end|>{% else %}
{% if m.reasoning %}<|channel>thought {{ m.reasoning }}<channel|>{% endif %}
{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{{ call.function.arguments | length }}\
<tool_call|><|tool_response><|"|>{{ messages[-1].content }}<|"|>{% endfor %}
{{ m.content }}{% endif %}{% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS | {"additionalProperties": True}}}]
CALL = '<|tool_call>call:add{a:1,b:2,why:<|"|>é "q"<|"|>}<tool_call|>'


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    write_agent_model(folder := tmp_path_factory.mktemp("gemma"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_a_reply_is_read_and_sent_back_in_its_order(client):
    script = f"<|channel>thought\nHm.\n<channel|>Adding.{CALL}<|tool_response>and a result of its own making"
    asked = {"model": "", "messages": [{"role": "user", "content": say(script)}], "tools": TOOLS}
    with client.chat.completions.stream(**asked) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for reply in (streamed, client.chat.completions.create(**asked)):
        message = reply.choices[0].message
        assert (message.reasoning, message.content, reply.choices[0].finish_reason) == ("Hm.", "Adding.", "tool_calls")
        assert [json.loads(each.function.arguments) for each in message.tool_calls] == [
            {"a": 1, "b": 2, "why": 'é "q"'}
        ]

    asked["messages"] += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}]
    prompt = client.chat.completions.create(**asked, extra_body={"return_prompt_text": True}).prompt_text
    assert prompt.endswith('thought Hm.<channel|>Adding.<|tool_call>call:add3<tool_call|><|tool_response><|"|>3<|"|>')


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "add"}}])
def test_a_forced_call_may_follow_thinking(client, choice):
    tools = [{"type": "function", "function": {"name": "add", "parameters": NUMBERS}}]

    def answer(arguments):
        script = f"<|channel>thought\nHm.<channel|><|tool_call>call:add{{{arguments}}}<tool_call|>"
        messages = [{"role": "user", "content": say(script)}]
        return client.chat.completions.create(model="", messages=messages, tools=tools, tool_choice=choice)

    message = answer("a:1,b:2").choices[0].message
    assert (message.reasoning, message.tool_calls[0].function.arguments) == ("Hm.", '{"a": 1, "b": 2}')
    with pytest.raises(openai.InternalServerError):  # the stand-in's way of saying that the mask forbids its script
        answer("a:1")
