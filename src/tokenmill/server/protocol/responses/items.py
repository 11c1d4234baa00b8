"""Input items as the messages of a chat."""

import base64
from collections.abc import Iterable
from typing import Any

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.server.protocol.responses.functions import qualified
from tokenmill.text.messages import (
    IMAGE_KEYS_OF_PART,
    Message,
    joined_content,
    not_text,
    refuse_media,
    with_parts_content,
)

Item = dict[str, Any]

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_PACKED = "tokenmill:"


def messages_of(instructions: str | None, items: Iterable[Item], *, keeps_old_thinking: bool) -> list[Message]:
    conversation = _Conversation()
    if instructions:
        conversation.add({"role": "system", "content": instructions})
    for item in items:
        conversation.add(item)
    messages = conversation.messages
    if not messages:
        raise ValidationError("input is empty. Send a string, or at least one message.", parameter="input")
    if not keeps_old_thinking:
        last_question = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=0)
        for message in messages[:last_question]:
            message.pop("reasoning_content", None)
    return messages


def packed(thinking: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. The same text goes out in the clear."""
    return _PACKED + base64.b64encode(thinking.encode()).decode()


class _Conversation:
    """The items of one reply, which are its thinking, text and calls, become one message again."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._call_ids: set[str] = set()

    def add(self, item: Item) -> None:
        refuse_media(item, "input")
        match item.get("type") or "message":
            case "message":
                self._add_message(item)
            case "reasoning":
                self._add_thinking(item)
            case "function_call":
                self._add_call(item)
            case "function_call_output":
                self._add_result(item)
            case other:
                kinds = "items of type message, reasoning, function_call, function_call_output or item_reference"
                raise checks.refusal("input", kinds, other)

    def _add_message(self, item: Item) -> None:
        role = "system" if item.get("role") == "developer" else item.get("role")  # few templates know that role
        if role not in ("user", "assistant", "system"):
            raise checks.refusal("input", "messages whose role is user, assistant, system or developer", role)
        if item.get("tool_calls"):
            raise ValidationError("A message has tool_calls. Send each as a function_call item.", parameter="input")
        new = {"role": role, "content": _content_of(item.get("content"), "content")}
        if role == "user":
            self.messages.append(new)
        else:
            message = self._last_of(role)
            parts = [part for each in (message, new) if each["content"] for part in with_parts_content(each)["content"]]
            message["content"] = joined_content(parts, "\n\n")

    def _add_thinking(self, item: Item) -> None:
        thinking = _text_of(item.get("content") or "", "content") or _unpacked(item.get("encrypted_content"))
        if thinking := thinking or _text_of(item.get("summary") or "", "summary"):
            message = self._last_of("assistant")
            message["reasoning_content"] = "\n\n".join(filter(None, (message.get("reasoning_content"), thinking)))

    def _add_call(self, item: Item) -> None:
        call_id, name = _string(item, "call_id"), qualified(item.get("namespace"), _string(item, "name"))
        self._call_ids.add(call_id)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": item.get("arguments")}}
        self._last_of("assistant").setdefault("tool_calls", []).append(call)

    def _add_result(self, item: Item) -> None:
        if (call_id := _string(item, "call_id")) not in self._call_ids:
            raise ValidationError(
                f"No function_call before this output has the call_id {call_id!r}. "
                "Send the call too, or set previous_response_id.",
                parameter="input",
            )
        content = _content_of(item.get("output"), "output")
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def _last_of(self, role: str) -> Message:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]


def _text_of(content: object, key: str) -> str:
    if not isinstance(text := _content_of(content, key), str):
        raise checks.refusal("input", f"reasoning items whose {key} is text", content)
    return text


def _content_of(content: object, key: str) -> str | list[Item]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise checks.refusal("input", f"items whose {key} is a string or a list of parts", content)
    return joined_content(map(_read_part, content), "\n")


def _read_part(part: Item) -> str | Item:
    """An image part stays as it is, since chat reads every spelling."""
    if str(kind := part.get("type")) in IMAGE_KEYS_OF_PART:
        return part
    if kind and kind not in _TEXT_PARTS:
        raise not_text(kind, "input")
    refuse_media(part, "input")
    if not kind:
        raise checks.refusal("input", "items whose parts each have a type", part)
    return _string(part, "refusal" if kind == "refusal" else "text")


def _string(holder: Item, key: str) -> str:
    if not isinstance(value := holder.get(key), str):
        raise checks.refusal("input", f"items in which the {key} of each {holder['type']} is a string", value)
    return value


def _unpacked(content: object) -> str:
    """Another provider's cannot be read, and was never this model's thinking."""
    if not isinstance(content, str) or not content.startswith(_PACKED):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_PACKED), validate=True).decode()
    except ValueError:
        raise checks.refusal("input", "items whose encrypted_content is as this server sent it", content) from None
