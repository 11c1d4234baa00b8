"""The system prompt and the content blocks of a request, as chat messages."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tokenmill.errors import ValidationError
from tokenmill.server.protocol.messages.request import (
    BlockParam,
    CountTokensRequest,
    DocumentParam,
    ImageParam,
    ImageUrlParam,
    MediaParam,
    MessageParam,
    RedactedThinkingParam,
    SearchResultParam,
    TextParam,
    ThinkingParam,
    ToolReferenceParam,
    ToolResultParam,
    ToolUseParam,
)
from tokenmill.server.protocol.messages.signature import hidden_in
from tokenmill.text.messages import Message, joined_content, not_text

# Coding agents put it first and change it with each request, so no prefix would ever be found in the cache.
_BILLING_HEADER = "x-anthropic-billing-header"

_Piece = str | dict[str, Any]  # a text, or an image as a part of a chat message


def chat_messages(body: CountTokensRequest) -> list[Message]:
    """Neighbours of one role are one message, as this API defines."""
    messages: list[Message] = []
    for role, neighbours in groupby(_shown(body), lambda message: message.role):
        blocks = [block for message in neighbours for block in message.blocks]
        if role == "assistant":
            messages.append(_assistant_message(blocks))
        elif role == "user":
            messages += _user_messages(blocks)
        else:
            messages.append({"role": role, "content": _content(blocks)})
    return messages


def _shown(body: CountTokensRequest) -> Iterator[MessageParam]:
    system = body.system or ""
    given = [MessageParam("system", system if isinstance(system, str) else [*system]), *body.messages]
    last_user = max((index for index, each in enumerate(given) if each.role == "user"), default=0)
    for index, message in enumerate(given):
        if message.output_config:
            raise _refusal("A message's own output_config is not supported. Move it to the top of the request.")
        if message.role != "system":
            yield message
        elif (blocks := _unbilled(message)) and not (message.clear_at == "next_user_message" and index < last_user):
            yield MessageParam("system", blocks)


def _unbilled(message: MessageParam) -> list[BlockParam]:
    if isinstance(text := message.content, str) and text.startswith(_BILLING_HEADER):  # a gateway joined the blocks
        message = MessageParam("system", text.partition("\n")[2].lstrip("\n"))
    return [
        block
        for block in message.blocks
        if not isinstance(block, TextParam) or (block.text and not block.text.startswith(_BILLING_HEADER))
    ]


def _user_messages(blocks: list[BlockParam]) -> list[Message]:
    """Results come first, since templates expect them right after their calls."""
    messages = [_tool_message(block) for block in blocks if isinstance(block, ToolResultParam)]
    rest = [block for block in blocks if not isinstance(block, ToolResultParam)]
    return [*messages, {"role": "user", "content": _content(rest)}] if rest or not messages else messages


def _tool_message(result: ToolResultParam) -> Message:
    content = joined_content(_pieces(result.content or ""), "\n")
    if result.is_error or result.status == "failed":  # templates have no place for it but the text
        content = joined_content(["Error: ", *([content] if isinstance(content, str) else content)], "")
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _assistant_message(blocks: list[BlockParam]) -> Message:
    thoughts, calls, said = [], [], []
    for block in blocks:
        if isinstance(block, ThinkingParam):
            thoughts.append(block.thinking or hidden_in(block.signature))
        elif isinstance(block, ToolUseParam):
            function = {"name": block.name, "arguments": block.input}
            calls.append({"id": block.id, "type": "function", "function": function})
        elif not isinstance(block, RedactedThinkingParam):
            said.append(block)
    message: Message = {"role": "assistant", "content": _content(said), "tool_calls": calls}
    if thinking := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = thinking
    return message


def _content(blocks: Sequence[BlockParam]) -> str | list[dict[str, Any]]:
    parts = [{"type": "text", "text": each} if isinstance(each, str) else each for each in _pieces(blocks) if each]
    return parts if len(parts) > 1 else joined_content(parts, "")


def _pieces(content: str | Sequence[BlockParam]) -> list[_Piece]:
    return [content] if isinstance(content, str) else [piece for block in content for piece in _pieces_of(block)]


def _pieces_of(block: BlockParam) -> Sequence[_Piece]:
    if isinstance(block, TextParam):
        return [block.text]
    if isinstance(block, ToolReferenceParam):
        return [block.tool_name]
    if isinstance(block, DocumentParam | SearchResultParam):
        content = joined_content(filter(None, _lines_of(block)), "\n")
        return [content] if isinstance(content, str) else content
    if isinstance(block, ImageParam):
        return [{"type": "image", "url": _url_of(block)}]
    if isinstance(block, ImageUrlParam):
        return [{"type": "image_url", "image_url": block.image_url}]
    if isinstance(block, MediaParam):
        raise not_text(block.__struct_config__.tag)
    role = "user" if isinstance(block, ToolResultParam) else "assistant"
    raise _refusal(f"A block of type {block.__struct_config__.tag!r} belongs to the role {role!r}. Move it there.")


def _url_of(block: ImageParam) -> str | None:
    source = block.source
    if source.type not in ("base64", "url"):
        raise _refusal(f"An image with a source of type {source.type!r} is not supported. Send it in base64.")
    return source.url if source.type == "url" else source.data and f"data:;base64,{source.data}"


def _lines_of(block: DocumentParam | SearchResultParam) -> list[_Piece | None]:
    if block.citations and block.citations.enabled:
        raise _refusal("citations are not supported. Remove them.")
    if isinstance(block, SearchResultParam):
        return [block.title, block.source, *_pieces(block.content)]
    if block.source.type not in ("text", "content"):
        raise _refusal(f"A document with a source of type {block.source.type!r} is not supported. Send its text.")
    return [block.title, block.context, block.source.data, *_pieces(block.source.content)]


def _refusal(message: str) -> ValidationError:
    return ValidationError(message, parameter="messages")
