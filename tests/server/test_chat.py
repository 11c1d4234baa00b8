"""/v1/chat/completions through the real client. The stand-in repeats the prompt up to its first end of turn."""

import shutil
from pathlib import Path

import openai
import pytest

from tests.server.running import Server

HELLO = [{"role": "user", "content": "Hello 🙂"}]
REPLY = "user\nHello 🙂"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


def prompt_of(server, messages, **fields):
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True} | fields
    token_ids = server.ask("/v1/chat/completions", body).json()["prompt_token_ids"]
    return server.ask("/detokenize", {"tokens": token_ids}).json()["prompt"]


def test_a_reply_has_openais_shape(client):
    reply = client.chat.completions.create(model="parrot", messages=HELLO, n=2)
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", "parrot", "chatcmpl-")
    for index, choice in enumerate(reply.choices):
        assert (choice.index, choice.message.role, choice.message.content) == (index, "assistant", REPLY)
        assert (choice.finish_reason, choice.stop_reason) == ("stop", 4)
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


def test_a_stream_opens_each_choice_with_its_role(client):
    options = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        model="parrot", messages=HELLO, n=2, stream=True, stream_options=options
    )
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    for index in range(2):
        first, *rest = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert "".join(each.delta.content for each in rest) == REPLY
        assert [each.finish_reason for each in rest] == [None] * (len(rest) - 1) + ["stop"]
    assert (
        last.choices == [] and last.usage == client.chat.completions.create(model="parrot", messages=HELLO, n=2).usage
    )


def test_the_clients_stream_helper_rebuilds_the_reply(client):
    with client.chat.completions.stream(model="parrot", messages=HELLO, logprobs=True) as stream:
        (streamed,) = stream.get_final_completion().choices
    (whole,) = client.chat.completions.create(model="parrot", messages=HELLO, logprobs=True).choices
    assert (streamed.message.content, streamed.logprobs.content) == (whole.message.content, whole.logprobs.content)


def test_the_length_of_a_reply(server):
    def length(**fields):
        usage = server.ask("/v1/chat/completions", {"messages": HELLO, "ignore_eos": True} | fields).json()["usage"]
        return usage["completion_tokens"], usage["total_tokens"]

    assert length()[1] == 256
    assert length(max_tokens=1)[0] == 1
    assert length(max_tokens=1, max_completion_tokens=3)[0] == 3


def test_logprobs_carry_each_tokens_own_bytes(client):
    reply = client.chat.completions.create(model="parrot", messages=HELLO, logprobs=True, top_logprobs=2)
    content = reply.choices[0].logprobs.content
    assert b"".join(bytes(each.bytes) for each in content).decode() == f"<s><|im_start|>{REPLY}<|im_end|>"
    assert {tuple((top.token, top.logprob) for top in each.top_logprobs) for each in content} == {
        (("<s>", -9999), ("</s>", -1))
    }


def test_the_prompt_is_what_transformers_makes(server, model):
    transformers = pytest.importorskip("transformers")
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True
    )["input_ids"]
    body = {"messages": messages, "return_token_ids": True, "stream": True}
    assert server.ask("/v1/chat/completions", body).events()[0]["prompt_token_ids"] == expected
    assert server.ask("/tokenize", {"messages": messages}).json()["tokens"] == expected


def test_parts_null_content_and_past_calls_are_text(server):
    call = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "2"},
        {"role": "assistant"},
    ]
    turns = ["user\na\nb", "assistant\n", "tool\n2", "assistant\n"]
    expected = "<s>" + "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert prompt_of(server, messages, add_generation_prompt=False) == expected


def test_a_last_message_can_be_continued_and_echoed(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    fields = {"add_generation_prompt": False, "continue_final_message": True}
    assert prompt_of(server, messages, **fields).endswith("<|im_start|>assistant\nWell,")
    reply = server.ask("/v1/chat/completions", {"messages": messages, "echo": True} | fields).json()
    assert reply["choices"][0]["message"]["content"] == f"Well,{REPLY}"


def test_a_template_in_a_request_needs_trust_and_stays_in_the_sandbox(server, start_server, tmp_path):
    body = {"messages": HELLO, "chat_template": "{{ messages[0].content }}"}
    for path in ("/v1/chat/completions", "/tokenize"):
        refusal = server.ask(path, body)
        assert refusal.status == 400 and b"--trust-request-chat-template" in refusal.body
    smuggled = {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert server.ask("/v1/chat/completions", smuggled).status == 400

    defaults = ("--default-chat-template-kwargs", '{"a": "default", "b": "default"}')
    trusting = start_server("--trust-request-chat-template", *defaults, "--response-role", "oracle")
    template = "{{ a }} {{ b }} {{ enable_thinking }} {{ documents[0].text }} {{ tools[0].function.name }}"
    fields = {"reasoning_effort": "none", "documents": [{"text": "page"}], "tools": TOOLS, "tool_choice": "none"}
    prompt = prompt_of(trusting, HELLO, chat_template=template, chat_template_kwargs={"b": "mine"}, **fields)
    assert prompt == "default mine False page add"
    assert trusting.ask("/v1/chat/completions", body).json()["choices"][0]["message"]["role"] == "oracle"

    (tmp_path / "private.jinja").write_text("{{ 'private' }}")
    for template in ("{{ ''.__class__.__mro__[1].__subclasses__() }}", str(tmp_path / "private.jinja"), "{% if %}"):
        assert trusting.ask("/v1/chat/completions", body | {"chat_template": template}).status == 400


def test_a_base_model_names_the_flag_that_gives_it_a_template(model, tmp_path):
    base = Path(shutil.copytree(model, tmp_path / "base"))
    template = (base / "chat_template.jinja").rename(tmp_path / "chatml.jinja")
    with Server(base) as bare, Server(base, "--chat-template", template) as helped:
        refusal = bare.ask("/v1/chat/completions", {"messages": HELLO})
        assert refusal.status == 400 and "--chat-template" in refusal.json()["error"]["message"]
        assert (
            helped.ask("/v1/chat/completions", {"messages": HELLO}).json()["choices"][0]["message"]["content"] == REPLY
        )


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="`gpt-4` does not exist"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="parrot", messages=HELLO, tools=TOOLS, stream=True)
    assert caught.value.param == "tool_choice"


def test_the_prompts_text_is_returned_if_asked_for(server):
    path, body = "/v1/chat/completions", {"messages": HELLO, "return_prompt_text": True}
    first, *rest = server.ask(path, body | {"stream": True}).events()
    assert server.ask(path, body).json()["prompt_text"] == first["prompt_text"] == prompt_of(server, HELLO)
    assert not any("prompt_text" in chunk for chunk in rest)
