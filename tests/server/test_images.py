"""Images in each API, through the real clients."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.running import eventually
from tests.server.test_media import assert_refused
from tests.text.pictures import data_url, encoded, host, image_part, picture
from tokenmill.server.limits import MAX_BODY_BYTES

__all__ = ["host"]

CHAT = "/v1/chat/completions"
RED, BLUE = "[3x2 ff0000]", "[3x2 0000ff]"


def text(words, kind="text"):
    return {"type": kind, "text": words}


def asking(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts)}], "max_tokens": 1, **fields}


@pytest.fixture
def red():
    return encoded(picture())


@pytest.fixture
def seen(vision_server):
    """The prompt of a request as the engine got it, from the log."""

    def seen(request_id):
        line = next(line for line in vision_server.log.splitlines() if f"Received request {request_id}:" in line)
        token_ids = list(map(int, line.rpartition("[")[2].rstrip("].").split(",")))
        prompt = vision_server.ask("/detokenize", {"tokens": token_ids}).json()["prompt"]
        return prompt.replace("<|im_start|>", "").split("<|im_end|>")[:-1]

    return seen


@pytest.fixture
def client(vision_server):
    import openai

    with openai.OpenAI(base_url=f"{vision_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_in_a_chat(vision_server, client, seen, host, red):
    body = asking(image_part(red), text("and"), image_part(f"{host.url}/blue"))
    reply = client.chat.completions.create(model="", **body)
    assert seen(reply.id) == [f"user:{RED}and{BLUE}"]
    assert vision_server.ask("/tokenize", body).json()["count"] == reply.usage.prompt_tokens
    smaller = {"mm_processor_kwargs": {"do_image_splitting": False}}
    chunks = list(client.chat.completions.create(model="", stream=True, extra_body=smaller, **body))
    assert seen(chunks[0].id) == ["user:[ff0000]and[0000ff]"]
    assert vision_server.ask("/tokenize", body | smaller).json()["count"] < reply.usage.prompt_tokens
    assert client.models.list().data[0].max_images == 3
    assert data_url(red)[-40:] not in vision_server.log


def test_in_responses_and_their_history(client, seen, host, red):
    question = {
        "role": "user",
        "content": [text("See", "input_text"), {"type": "input_image", "image_url": data_url(red)}],
    }
    first = client.responses.create(model="", input=[question], max_output_tokens=1)
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = [{"type": "input_image", "image_url": f"{host.url}/blue"}, text("Found", "input_text")]
    items = [
        call,
        {"type": "function_call_output", "call_id": "1", "output": output},
        {"role": "system", "content": "!"},
    ]
    second = client.responses.create(model="", input=items, previous_response_id=first.id, max_output_tokens=1)
    assert seen(second.id) == [f"user:See{RED}", "assistant:", f"tool:{BLUE}Found", "system:!"]


def test_in_messages_and_their_results(vision_server, seen, host, red):
    import anthropic

    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(red).decode()}
    linked = {"type": "image", "source": {"type": "url", "url": f"{host.url}/blue"}}
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text("a"), text("b"), linked]}
    messages = [
        {"role": "user", "content": [{"type": "image", "source": source}, text("See")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [result, {"type": "document", "source": {"type": "content", "content": [linked]}}]},
    ]
    with anthropic.Anthropic(base_url=vision_server.url, api_key="none", max_retries=0) as client:
        reply = client.messages.create(model="", messages=messages, max_tokens=1)
        count = client.messages.count_tokens(model="", messages=messages).input_tokens
    assert seen(reply.id) == [f"user:{RED}See", "assistant:", f"tool:Error: a\nb{BLUE}", f"user:{BLUE}"]
    assert count == reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)


def test_a_prompt_that_is_too_long_to_run_is_still_counted(vision_server, red):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(red).decode()}
    limit = vision_server.ask("/tokenize", {"prompt": ""}).json()["max_model_len"]
    words = text("a b " * limit)
    body = asking(words, image_part(red), image_part(red))
    assert "maximum context length" in vision_server.ask(CHAT, body).json()["error"]["message"]
    tokens = vision_server.ask("/tokenize", body).json()["tokens"]
    assert len(tokens) > limit
    assert f"a b {RED}{RED}" in vision_server.ask("/detokenize", {"tokens": tokens}).json()["prompt"]
    messages = [{"role": "user", "content": [words, *[{"type": "image", "source": source}] * 2]}]
    counted = vision_server.ask("/v1/messages/count_tokens", {"model": "", "messages": messages})
    assert counted.json() == {"input_tokens": len(tokens)}


def test_refusals_come_before_any_fetch(vision_server, host, red):
    linked = image_part(f"{host.url}/red")
    for body, words in [
        (asking(*[linked] * 4), "At most 3"),
        (asking(linked, image_part(f"{host.other_name}/red")), "--allowed-media-domains"),
        (asking(linked, temperature=-1), "temperature"),
        (asking(image_part(red[:45])), "broken"),
    ]:
        answer = vision_server.ask(CHAT, body)
        assert (answer.status, words in answer.json()["error"]["message"]) == (400, True), answer
    for kind in ("input_audio", "audio_url", "video_url"):
        assert_refused(vision_server, CHAT, asking(linked, {"type": kind, kind: {"url": f"{host.url}/red"}}), kind)
    assert host.asked == []


def test_only_images_may_make_a_body_large(vision_server, red):
    padded = image_part(red + bytes(MAX_BODY_BYTES))
    assert vision_server.ask(CHAT, asking(padded)).status == 200
    assert vision_server.ask(CHAT, asking(image_part(red), text("a" * (MAX_BODY_BYTES + 99)))).status == 413


def test_slow_hosts_hold_up_no_other_request(vision_server, host):
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(vision_server.ask, CHAT, asking(image_part(f"{host.url}/held"))) for _ in range(20)]
        eventually(lambda: len(host.asked) >= 16)
        for words in ("Short", "Long " * 500 + " " * 8000):
            assert vision_server.ask("/tokenize", asking(text(words))).status == 200
        assert vision_server.ask(CHAT, asking(text("An image?"), stream=True)).events()
        assert not any(each.done() for each in waiting)
        host.release.set()
        assert {each.result().status for each in waiting} == {200}
