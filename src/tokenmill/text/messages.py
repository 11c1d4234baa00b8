"""Chat messages as clients write them, turned into what chat templates were written for."""

import hashlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

from tokenmill import checks
from tokenmill.errors import ValidationError

Message: TypeAlias = dict[str, Any]

# The kinds of content part that are text, and the key that holds it.
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Where other formats keep a message's words. Templates would not look there.
_OTHER_CONTENT_KEYS = ("text", "contents", "parts", "value", "message", "prompt", "Content")
# Where clients put what is not text, in a message or beside a part's text.
_MEDIA_KEYS = (
    *("image", "images", "image_url", "image_pil", "image_embeds", "input_image"),
    *("audio", "audios", "audio_url", "audio_embeds", "input_audio", "video", "videos", "video_url"),
    *("file", "files", "file_id", "file_data", "file_url", "attachments", "inline_data", "multi_modal_data"),
)


def read_conversation(messages: object) -> list[Message]:
    """Checked copies, in which `content` is a string or a list of text parts and tool calls' arguments are dicts."""
    conversation = [_read_message(message) for message in checks.items("messages", messages, of="messages")]
    if not conversation:
        raise ValidationError("The conversation is empty. Pass at least one message.", parameter="messages")
    return conversation


def with_string_content(message: Message) -> Message:
    content = message["content"]
    return message if isinstance(content, str) else message | {"content": "\n".join(part["text"] for part in content)}


def with_parts_content(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [_text_part(content)]} if isinstance(content, str) else message


def with_ids_of_length(message: Message, length: int) -> Message:
    """Ids that are as long already stay as they are."""

    def fitted(holder: dict[str, Any], key: str) -> dict[str, Any]:
        given = holder.get(key)
        if not isinstance(given, str) or len(given) == length:
            return holder
        return holder | {key: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:length]}

    if "tool_calls" in message:
        return message | {"tool_calls": [fitted(call, "id") for call in message["tool_calls"]]}
    return fitted(message, "tool_call_id")


def as_dict(value: Any, what: str, parameter: str = "messages") -> dict[str, Any]:
    if hasattr(value, "model_dump"):  # a reply of the openai client, appended as it came
        value = value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping):
        raise checks.refusal(parameter, f"made of {what}, each a dict", value)
    return dict(value)


def refuse_media(holder: Mapping[str, Any], parameter: str = "messages") -> None:
    """For a message or a part that would pass for text."""
    for key in _MEDIA_KEYS:
        value = holder.get(key)  # perhaps an array, which has no truth value
        if value is not None and not (isinstance(value, str | list | dict) and not value):
            raise not_text(key, parameter)


def not_text(kind: object, parameter: str = "messages") -> ValidationError:
    return ValidationError(
        f"Content of type {reprlib.repr(kind)} is not supported: the model is served for text alone. Send text only.",
        parameter=parameter,
    )


def _read_message(given: object) -> Message:
    message = as_dict(given, "messages")
    if not isinstance(message.get("role"), str):
        raise ValidationError("A message has no role. Give each one a role, such as 'user'.", parameter="messages")
    refuse_media(message)

    content = message.get("content")
    if content is None and (stray := next(filter(message.get, _OTHER_CONTENT_KEYS), None)):
        raise ValidationError(f"A message has {stray!r} but no 'content'. Rename the key.", parameter="messages")
    if isinstance(content, list | tuple):
        message["content"] = [_read_part(part) for part in content]
    elif content is None or isinstance(content, str):
        message["content"] = content or ""
    else:
        raise checks.refusal("content", "a string, a list of parts or None", content)

    # Templates ask whether the key is there, not whether it holds anything.
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_read_tool_call(call) for call in checks.items("tool_calls", calls, of="calls")]
    if thoughts := message.get("reasoning_content") or message.get("reasoning"):
        message["reasoning"] = message["reasoning_content"] = thoughts
    return message


def _read_part(given: object) -> dict[str, str]:
    if isinstance(given, str):
        return _text_part(given)
    part = as_dict(given, "content parts")
    kind = str(part.get("type") or next(iter(part), "text"))
    if kind not in _TEXT_KEY_OF_PART:
        raise not_text(kind)
    refuse_media(part)
    return _text_part(checks.text("content", part.get(_TEXT_KEY_OF_PART[kind])))


def _read_tool_call(given: object) -> dict[str, Any]:
    call = as_dict(given, "tool calls")
    if "function" not in call:
        return _with_parsed_arguments(call)
    return call | {"function": _with_parsed_arguments(as_dict(call["function"], "tool calls"))}


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Templates encode arguments themselves. Broken ones become {}, so one bad call does not end a conversation."""
    arguments = function.get("arguments")
    function.pop("parsed_arguments", None)  # the openai client's own, which some templates would print
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()  # no NaN, and no lone surrogate
        except (ValueError, RecursionError):
            arguments = None
    return function | {"arguments": dict(arguments) if isinstance(arguments, Mapping) else {}}


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
