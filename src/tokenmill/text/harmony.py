"""Harmony, in which gpt-oss converses: its markers, and a conversation as its chat template needs it.

A reply is a row of messages. The prompt ends with the first one's `<|start|>assistant`:

    <|start|>assistant<|channel|>analysis<|message|>THINKING<|end|>
    <|start|>assistant<|channel|>commentary<|message|>A WORD BEFORE A CALL<|end|>
    <|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
    <|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
"""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill import checks
from tokenmill.text.jinja import Verbatim
from tokenmill.text.messages import Message, with_string_content

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
REPLY_ENDS = ("<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, *REPLY_ENDS)
ASSISTANT = f"{START}assistant"
FUNCTIONS = "functions."  # before the name of a client's tool

# The model knows three efforts. The APIs have more.
_EFFORTS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high"}
_EFFORTS |= {"xhigh": "high", "max": "high"}
_INSTRUCTING_ROLES = ("system", "developer")


def is_taught_by(template: str) -> bool:
    return CHANNEL in template and MESSAGE in template


def fit_variables(variables: dict[str, Any]) -> dict[str, Any]:
    fitted = variables | {"tools": variables["tools"] and list(map(_fitted_tool, variables["tools"]))}
    if (effort := fitted.pop("reasoning_effort", None)) is None:
        return fitted
    if not isinstance(effort, str) or effort not in _EFFORTS:
        raise checks.refusal("reasoning_effort", "'low', 'medium' or 'high'", effort)
    return fitted | {"reasoning_effort": _EFFORTS[effort]}


def fit_conversation(conversation: list[Message]) -> list[Message]:
    """The template reads instructions only from the first message, and only the first call of a message."""
    messages = list(map(with_string_content, conversation))
    leading = list(itertools.takewhile(lambda message: message["role"] in _INSTRUCTING_ROLES, messages))
    fitted = [leading[0] | {"content": "\n\n".join(each["content"] for each in leading)}] if leading else []
    # A message, and the results that follow it.
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages[len(leading) :]:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message | {"content": Verbatim(message["content"])})
        else:
            groups.append((message | {"role": "user"} if message["role"] in _INSTRUCTING_ROLES else message, []))
    for message, results in groups:
        if thinking := message.get("reasoning"):
            message = {"thinking": thinking} | message
        fitted += _one_call_at_a_time(message, results) if "tool_calls" in message else [message, *results]
    return fitted


def _one_call_at_a_time(message: Message, results: list[Message]) -> Iterator[Message]:
    """Each call with its result, since the template names a result after the call before it."""
    calls = message["tool_calls"]
    index_of_id = {str(call["id"]): index for index, call in enumerate(calls) if call.get("id")}
    results_of: list[list[Message]] = [[] for _ in calls]
    for place, result in enumerate(results):
        results_of[index_of_id.get(str(result.get("tool_call_id")), min(place, len(calls) - 1))].append(result)
    # It has one place for what comes before a call, and refuses thinking and text together.
    thinking = "\n\n".join(map(str, filter(None, (message.get("thinking"), message["content"]))))
    for call, own_results in zip(calls, results_of, strict=True):
        yield {"role": message["role"], "content": "", "tool_calls": [call]} | (
            {"thinking": thinking} if thinking else {}
        )
        yield from own_results
        thinking = ""


def _fitted_tool(tool: Any) -> Any:
    """The template joins a description, and the default of a choice, to its text, and fails unless they are text."""
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    function = {**function, "description": function.get("description") or ""}
    parameters = function.get("parameters")
    if isinstance(parameters, Mapping) and isinstance(properties := parameters.get("properties"), Mapping):
        function["parameters"] = {**parameters, "properties": {k: _with_text_default(v) for k, v in properties.items()}}
    return {**tool, "function": function}


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema
