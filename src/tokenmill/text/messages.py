"""Chat messages as clients write them, turned into what chat templates were written for."""

import hashlib
import itertools
import json
import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from tokenmill import checks
from tokenmill.errors import ValidationError

Message: TypeAlias = dict[str, Any]
ImageSink: TypeAlias = Callable[[str, object], None]  # takes a part's type, and its URL or picture

IMAGE_PART = {"type": "image"}  # all that a template sees of one

# The kinds of content part that are text, and the key that holds it.
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# The same for images, in the spellings of OpenAI, vLLM and transformers.
IMAGE_KEYS_OF_PART = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "image_url"),
}
# Where other formats keep a message's words. Templates would not look there.
_OTHER_CONTENT_KEYS = ("text", "contents", "parts", "value", "message", "prompt", "Content")
# Where clients put what is not text, in a message or beside a part's text.
_MEDIA_KEYS = (
    *("image", "images", "image_url", "image_pil", "image_embeds", "input_image"),
    *("audio", "audios", "audio_url", "audio_embeds", "input_audio", "video", "videos", "video_url"),
    *("file", "files", "file_id", "file_data", "file_url", "attachments", "inline_data", "multi_modal_data"),
)


def read_conversation(messages: object, take_image: ImageSink | None = None) -> list[Message]:
    """Checked copies, in which `content` is a string or a list of parts and tool calls' arguments are dicts.

    Each image goes to `take_image`, and IMAGE_PART stands in its place. Without that, images are refused.
    """
    conversation = [_read_message(each, take_image) for each in checks.items("messages", messages, of="messages")]
    if not conversation:
        raise ValidationError("The conversation is empty. Pass at least one message.", parameter="messages")
    return conversation


def has_image(message: Message) -> bool:
    return isinstance(message["content"], list) and IMAGE_PART in message["content"]


def text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if part != IMAGE_PART)


def with_string_content(message: Message) -> Message:
    """A message with an image keeps its parts."""
    return message if has_image(message) else message | {"content": text_of(message)}


def with_parts_content(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [_text_part(content)]} if isinstance(content, str) else message


def joined_content(parts: Iterable[str | dict[str, Any]], separator: str) -> str | list[dict[str, Any]]:
    """For another API's content, made of texts, text parts and unread image parts. With no image it is a string."""
    joined: list[dict[str, Any]] = []
    as_parts = (_text_part(part) if isinstance(part, str) else part for part in parts)
    for is_text, run in itertools.groupby(as_parts, lambda part: part["type"] == "text"):
        alike = list(run)
        joined += [_text_part(separator.join(part["text"] for part in alike))] if is_text else alike
    if all(part["type"] == "text" for part in joined):
        return "".join(part["text"] for part in joined)
    return [part for part in joined if part.get("text") != ""]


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
        f"Content of type {reprlib.repr(kind)} is not supported here. "
        "Send text, or a message with image parts to a model that takes them.",
        parameter=parameter,
    )


def _read_message(given: object, take_image: ImageSink | None) -> Message:
    message = as_dict(given, "messages")
    if not isinstance(message.get("role"), str):
        raise ValidationError("A message has no role. Give each one a role, such as 'user'.", parameter="messages")
    refuse_media(message)

    content = message.get("content")
    if content is None and (stray := next(filter(message.get, _OTHER_CONTENT_KEYS), None)):
        raise ValidationError(f"A message has {stray!r} but no 'content'. Rename the key.", parameter="messages")
    if isinstance(content, list | tuple):
        message["content"] = [_read_part(part, take_image) for part in content]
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


def _read_part(given: object, take_image: ImageSink | None) -> dict[str, str]:
    if isinstance(given, str):
        return _text_part(given)
    part = as_dict(given, "content parts")
    kind = str(part.get("type") or next((key for key in part if key != "uuid"), "text"))
    if take_image and kind in IMAGE_KEYS_OF_PART:
        take_image(kind, _image_in(part, IMAGE_KEYS_OF_PART[kind]))
        return dict(IMAGE_PART)
    if kind not in _TEXT_KEY_OF_PART:
        raise not_text(kind)
    refuse_media(part)
    return _text_part(checks.text("content", part.get(_TEXT_KEY_OF_PART[kind])))


def _image_in(part: dict[str, Any], keys: tuple[str, ...]) -> object:
    image = part.pop(next((key for key in keys if part.get(key) is not None), keys[0]), None)
    refuse_media(part)
    if part.get("text"):
        raise ValidationError("An image part has text too. Give the text a part of its own.", parameter="messages")
    return image.get("url") if isinstance(image, Mapping) else image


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
