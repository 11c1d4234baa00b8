"""What a reply says, in one shape for every route, whole or streamed, and whether it can be right."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tests.server.running import strict_json
from tools.soak.questions import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Question

WHOLE_ENDINGS = {"stop", "tool_calls", "completed", "end_turn", "stop_sequence", "tool_use"}
CUT_ENDINGS = {"length", "incomplete", "max_tokens", "model_context_window_exceeded"}


class BadReplyError(Exception):
    pass


@dataclass
class Choice:
    text: str = ""
    thinking: str = ""
    calls: list[str] = field(default_factory=list)  # their arguments
    token_ids: list[int] = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    ending: str | None = None


def read_answer(question: Question, body: bytes) -> list[Choice]:
    """Of a reply with status 200."""
    events = list(_events(question, body)) if question.body["stream"] else [strict_json(body)]
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    for event in events:
        if event.get("error"):
            raise BadReplyError(f"it holds an error: {event['error']}")
        _READERS[question.path](event, choices)
    count = question.body.get("n", 1) * (len(question.body["prompt"]) if "several prompts" in question.features else 1)
    if sorted(choices) != list(range(count)):
        raise BadReplyError(f"it has the choices {sorted(choices)}, and {count} were asked for")
    for choice in choices.values():
        _check(question, choice)
    return [choices[index] for index in range(count)]


def _events(question: Question, body: bytes) -> Iterator[dict]:
    lines = [line.removeprefix(b"data: ") for line in body.split(b"\n") if line.startswith(b"data: ")]
    if question.path in (COMPLETIONS, CHAT) and lines.pop() != b"[DONE]":
        raise BadReplyError("its stream has no [DONE]")
    return map(strict_json, lines)


def _check(question: Question, choice: Choice) -> None:
    """Also brings the calls to one spelling. The Messages API shows a cut call only in a stream, so those go."""
    if choice.ending not in WHOLE_ENDINGS | CUT_ENDINGS:
        raise BadReplyError(f"a choice ended with {choice.ending!r}")
    stops = question.body.get("stop") or question.body.get("stop_sequences") or ()
    if not question.body.get("echo") and not choice.thinking and any(stop in choice.text for stop in stops):
        raise BadReplyError(f"{choice.text!r} holds a stop string")
    if choice.ending in CUT_ENDINGS:
        choice.calls = [] if question.path == MESSAGES else choice.calls
        return
    choice.calls = [json.dumps(json.loads(call)) for call in choice.calls]
    if question.schema is not None:
        answer = choice.text.rpartition("</think>")[2]  # a completion's thinking stays in its text
        values = [json.loads(each) for each in (choice.calls if "tools" in question.features else [answer])]
        highest = question.schema["properties"]["a"]["maximum"]
        if not values or not all(0 <= value["a"] <= highest and len(value["b"]) <= 4 for value in values):
            raise BadReplyError(f"{values} does not fit the schema")


def _read_completion(event: dict, choices: dict[int, Choice]) -> None:
    for part in event["choices"]:
        choice = choices[part["index"]]
        choice.text += part["text"]
        choice.token_ids += part["token_ids"] or ()
        choice.logprobs += zip(*(part["logprobs"] or {}).values(), strict=True)
        choice.ending = part["finish_reason"]


def _read_chat(event: dict, choices: dict[int, Choice]) -> None:
    for part in event["choices"]:
        choice, message = choices[part["index"]], part.get("message") or part["delta"]
        choice.text += message.get("content") or ""
        choice.thinking += message.get("reasoning") or ""
        for call in message.get("tool_calls") or ():
            if call.get("id"):
                choice.calls.append("")
            choice.calls[-1] += call["function"].get("arguments") or ""
        choice.logprobs += (part.get("logprobs") or {}).get("content") or ()
        choice.ending = part["finish_reason"]


def _read_response(event: dict, choices: dict[int, Choice]) -> None:
    choice, kind = choices[0], event.get("type")
    for item in event.get("output", ()):
        text = "".join(part["text"] for part in item.get("content") or ())
        choice.text += text * (item["type"] == "message")
        choice.thinking += text * (item["type"] == "reasoning")
        choice.calls += [item["arguments"]] if item["type"] == "function_call" else []
    if kind == "response.output_text.delta":
        choice.text += event["delta"]
    elif kind == "response.reasoning_text.delta":
        choice.thinking += event["delta"]
    elif kind == "response.output_item.added" and event["item"]["type"] == "function_call":
        choice.calls.append("")
    elif kind == "response.function_call_arguments.delta":
        choice.calls[-1] += event["delta"]
    choice.ending = event.get("response", event).get("status")


def _read_message(event: dict, choices: dict[int, Choice]) -> None:
    choice = choices[0]
    for part in [*event.get("content", ()), event.get("content_block", {}), event.get("delta", {}), event]:
        choice.text += part.get("text", "")
        choice.thinking += part.get("thinking", "")
        if part.get("type") == "tool_use":
            choice.calls.append(json.dumps(part["input"]) if "content" in event else "")
        elif "partial_json" in part:
            choice.calls[-1] += part["partial_json"]
        choice.ending = part.get("stop_reason") or choice.ending


_READERS = {COMPLETIONS: _read_completion, CHAT: _read_chat, RESPONSES: _read_response, MESSAGES: _read_message}
