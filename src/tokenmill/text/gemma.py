"""Gemma 4's markers, and a conversation as its chat template needs it. One turn of the model spans calls and results:

<|turn>model\\n<|channel>thought\\nTHINKING<channel|>TEXT<|tool_call>call:NAME{KEY:<|"|>STRING<|"|>,KEY:1}<tool_call|>
<|tool_response>response:NAME{...}<tool_response|>ANSWER<turn|>
"""

from collections.abc import Callable, Iterator

from tokenmill.text.messages import Message

CHANNEL, CHANNEL_END = "<|channel>", "<channel|>"
CALL, CALL_END, QUOTE, RESULT = "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"

_PROBE = [{"role": "user", "content": "?"}, *({"role": "assistant", "content": text} for text in ("ONE", "TWO"))]


def is_taught_by(template: str) -> bool:
    return CALL in template and QUOTE in template


def fit_conversation(conversation: list[Message], render: Callable[[list[Message]], str]) -> list[Message]:
    """The template would put the text that came before calls after their results, and end the model's turn there.

    As a message of its own the text stays in place, provided that the template makes one turn of neighbours.
    """
    if not any(map(_has_text_and_calls, conversation)) or "ONETWO" not in render(_PROBE):
        return conversation
    return [each for message in conversation for each in _text_apart_from_calls(message)]


def _has_text_and_calls(message: Message) -> bool:
    return bool(message["content"]) and "tool_calls" in message and "tool_responses" not in message


def _text_apart_from_calls(message: Message) -> Iterator[Message]:
    if _has_text_and_calls(message):
        yield {key: value for key, value in message.items() if key != "tool_calls"}
        message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
    yield message
