"""What is not text is refused by name, wherever in a request it stands."""

import numpy as np
import pytest

from tests.api.scripted import engine
from tokenmill import LLM
from tokenmill.errors import ValidationError

__all__ = ["engine"]

URL = "data:image/png;base64,AAAA"
TEXT = {"type": "text", "text": "Hello"}
CHAT_PARTS = [
    ("image_url", {"type": "image_url", "image_url": {"url": URL}}),
    ("input_audio", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
    ("video_url", {"type": "video_url", "video_url": {"url": URL}}),
    ("file", {"type": "file", "file": {"file_data": URL}}),
    ("image_url", {"image_url": URL}),
    ("image_url", {"text": "With no type", "image_url": URL}),
    ("audio_url", TEXT | {"audio_url": URL}),
]
RESPONSES_PARTS = [
    *CHAT_PARTS,
    ("input_image", {"type": "input_image", "image_url": URL}),
    ("input_file", {"type": "input_file", "file_data": URL}),
]
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
IMAGE = {"type": "image", "source": SOURCE}
BLOCKS = [
    ("image", IMAGE),
    ("audio", {"type": "audio", "source": SOURCE}),
    ("video", {"type": "video", "source": SOURCE}),
    *CHAT_PARTS[:2],
    ("base64", {"type": "document", "source": SOURCE | {"media_type": "application/pdf"}}),
    ("file", {"type": "document", "source": {"type": "file", "file_id": "1"}}),
    ("image", {"type": "document", "source": {"type": "content", "content": [TEXT, IMAGE]}}),
    ("image", {"type": "search_result", "source": "a", "title": "b", "content": [IMAGE]}),
]
QUESTION = {"role": "user", "content": "Hello"}


def assert_refused(server, path, body, kind):
    answer = server.ask(path, body)
    assert answer.status == 400, body
    assert f"type {kind!r} is not supported" in answer.json()["error"]["message"], body


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/tokenize"])
def test_in_a_chat(server, path):
    for role in ("system", "user", "assistant", "tool"):
        for kind, part in CHAT_PARTS:
            assert_refused(server, path, {"messages": [{"role": role, "content": [TEXT, part]}, QUESTION]}, kind)
    for key, value in {"images": ["AAAA"], "audio": {"id": "1"}, "attachments": [{"file_id": "1"}]}.items():
        assert_refused(server, path, {"messages": [QUESTION | {key: value}]}, key)
    assert server.ask(path, {"messages": [QUESTION | {"images": [], "audio": None}], "max_tokens": 1}).status == 200


def test_in_a_response(server):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    for kind, part in RESPONSES_PARTS:
        inputs = [[{"role": role, "content": [TEXT, part]}] for role in ("system", "user", "assistant")]
        for items in [*inputs, [call, {"type": "function_call_output", "call_id": "1", "output": [part]}]]:
            assert_refused(server, "/v1/responses", {"input": items}, kind)
    assert_refused(server, "/v1/responses", {"input": [{"type": "input_image", "image_url": URL}]}, "image_url")


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_in_a_message(server, path):
    for kind, block in BLOCKS:
        result = {"type": "tool_result", "tool_use_id": "1", "content": [TEXT, block]}
        for role, content in (("system", block), ("user", block), ("assistant", block), ("user", result)):
            body = {"max_tokens": 1, "messages": [{"role": role, "content": [content]}, QUESTION]}
            assert_refused(server, path, body, kind)
    assert_refused(server, path, {"max_tokens": 1, "system": [TEXT, IMAGE], "messages": [QUESTION]}, "image")


def test_beside_the_prompt(server):
    bodies = {
        "completions": {"prompt": "Hello"},
        "chat/completions": {"messages": [QUESTION]},
        "responses": {"input": "Hello"},
        "messages": {"messages": [QUESTION], "max_tokens": 1},
    }
    for path, body in bodies.items():
        assert_refused(server, f"/v1/{path}", body | {"multi_modal_data": {"image": URL}}, "multi_modal_data")


def test_offline(model, engine):
    llm, picture = LLM(model), np.zeros((2, 2, 3))
    for kind, part in [*CHAT_PARTS, ("image", TEXT | {"image": picture}), ("image_pil", {"image_pil": picture})]:
        with pytest.raises(ValidationError, match=f"type {kind!r} is not supported"):
            llm.chat([{"role": "user", "content": [TEXT, part]}])
    with pytest.raises(ValidationError, match="multi_modal_data is not supported"):
        llm.generate({"prompt": "Hello", "multi_modal_data": {"image": picture}})
