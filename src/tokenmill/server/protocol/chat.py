"""/v1/chat/completions"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenmill import checks
from tokenmill.api.intake import required
from tokenmill.errors import ValidationError
from tokenmill.outputs import CompletionOutput, Logprob, PromptLogprobs, RequestOutput
from tokenmill.server.generation import Generation
from tokenmill.server.protocol import common, conversation
from tokenmill.server.protocol.common import Envelope, GenerationFields, Usage, by_rank, finite, token_label
from tokenmill.server.service import Service
from tokenmill.text.messages import read_conversation, with_string_content


class ChatRequest(GenerationFields, kw_only=True):
    messages: conversation.Messages
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    return_prompt_text: bool | None = None
    functions: Any = None
    function_call: Any = None
    modalities: list[Literal["text"]] | None = None
    audio: Any = None
    web_search_options: Any = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]  # the token's own, so that the parts of a character can be joined


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[TokenLogprob]


class ChatMessage(Struct):
    role: str
    content: str
    refusal: None = None
    tool_calls: list[Any] = []


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: list[int] | None


class ChatCompletion(Struct):
    id: str
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None
    prompt_logprobs: PromptLogprobs | None
    prompt_text: str | None
    object: Literal["chat.completion"] = "chat.completion"


class ChatDelta(Struct, omit_defaults=True, kw_only=True):
    role: str | None = None
    content: str


class ChatChunkChoice(Struct):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | None = None


class ChatChunk(Struct):
    id: str
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: Usage | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_text: str | UnsetType = UNSET
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"


def prepare(service: Service, headers: Mapping[str, str], body: ChatRequest) -> Generation:
    service.check_model(body.model)
    common.refuse_unsupported(body, "functions", "audio", "web_search_options")
    _check_combinations(body)
    decided: dict[str, Any] = {"logprobs": (body.top_logprobs or 0) if body.logprobs else None}
    for name in ("max_tokens", "max_completion_tokens"):  # the second wins
        if (asked := getattr(body, name)) is not None:
            decided["max_tokens"] = common.checked_max_tokens(service, name, asked)
    decided.setdefault("max_tokens", service.engine.config.generation.sampling_defaults.get("max_tokens"))

    variables: dict[str, Any] = {"documents": body.documents} if body.documents else {}
    if body.reasoning_effort is not None:
        variables |= {"reasoning_effort": body.reasoning_effort, "enable_thinking": body.reasoning_effort != "none"}
    tools = None if service.args.exclude_tools_when_tool_choice_none else body.tools
    prompt = {"prompt": conversation.render(service, body, tools, **variables)}
    request_id = common.reply_id("chatcmpl", body, headers)
    with common.naming_fields(prompt="messages", logprobs="top_logprobs"):
        params = common.sampling_params(service, body, **decided)
        requests = common.admit(
            service, body, headers, [prompt], params, request_id=request_id, add_special_tokens=False
        )
    return Generation(
        requests, _Writer(service, body, Envelope(service, body, request_id, requests)), bool(body.stream)
    )


def _check_combinations(body: ChatRequest) -> None:
    if body.function_call not in (None, "none", "auto"):
        raise ValidationError("function_call is not supported. Remove it.", parameter="function_call")
    if body.top_logprobs and not body.logprobs:
        raise ValidationError("top_logprobs needs logprobs. Set logprobs to true.", parameter="top_logprobs")
    if body.stream and body.prompt_logprobs is not None:
        raise ValidationError("prompt_logprobs cannot be streamed. Set stream to false.", parameter="prompt_logprobs")
    if body.tool_choice not in (None, "none", "auto") or (body.tools and body.tool_choice != "none"):
        raise ValidationError(
            'Replies are not parsed for tool calls. Remove tools and tool_choice, or set tool_choice to "none".',
            parameter="tool_choice",
        )


class _Writer:
    def __init__(self, service: Service, body: ChatRequest, envelope: Envelope) -> None:
        self._body = body
        self._envelope = envelope
        self._tokenizer = required(service.engine.tokenizer, "Chat")
        self._as_ids = common.labels_are_ids(service, body)
        self._has_begun = False
        (last,) = map(with_string_content, read_conversation(body.messages[-1:]))
        self._role: str = service.args.response_role if body.add_generation_prompt else last["role"]
        is_echoed = body.echo and last["role"] == self._role
        self._echoed: str = last["content"] if is_echoed else ""
        checks.text("messages", self._role + self._echoed)  # a template may have left them out of the prompt

    def whole(self, outputs: Sequence[RequestOutput]) -> ChatCompletion:
        (output,) = outputs
        self._envelope.count(0, output)
        choices = [
            ChatChoice(each.index, ChatMessage(self._role, self._echoed + each.text), *self._details(each))
            for each in output.outputs
        ]
        prompt_token_ids = output.prompt_token_ids if self._body.return_token_ids else None
        prompt_logprobs = common.finite_prompt_logprobs(output.prompt_logprobs)
        prompt_text = output.prompt if self._body.return_prompt_text else None
        return ChatCompletion(
            *self._envelope.fields, choices, self._envelope.usage(), prompt_token_ids, prompt_logprobs, prompt_text
        )

    def events(self, prompt_index: int, delta: RequestOutput) -> list[ChatChunk]:
        chunks = [] if self._has_begun else self._openings(delta)
        self._has_begun = True
        self._envelope.count(prompt_index, delta)
        for each in delta.outputs:
            chunks.append(self._chunk(ChatChunkChoice(each.index, ChatDelta(content=each.text), *self._details(each))))
        return chunks

    def last_events(self) -> Iterator[ChatChunk]:
        if self._envelope.ends_with_usage:
            yield ChatChunk(*self._envelope.fields, [], self._envelope.usage())

    def _openings(self, first: RequestOutput) -> list[ChatChunk]:
        opening = ChatDelta(role=self._role, content=self._echoed)
        chunks = [self._chunk(ChatChunkChoice(index, opening)) for index in range(self._body.n or 1)]
        if self._body.return_token_ids:
            chunks[0].prompt_token_ids = first.prompt_token_ids
        if self._body.return_prompt_text:
            chunks[0].prompt_text = first.prompt or ""
        return chunks

    def _chunk(self, choice: ChatChunkChoice) -> ChatChunk:
        return ChatChunk(*self._envelope.fields, [choice], self._envelope.running_usage())

    def _details(
        self, output: CompletionOutput
    ) -> tuple[ChatLogprobs | None, str | None, int | str | None, list[int] | None]:
        """The last four fields of a choice, whole or in a chunk."""
        scores = None
        if output.logprobs is not None:
            scores = ChatLogprobs([self._scored(*each) for each in zip(output.token_ids, output.logprobs, strict=True)])
        token_ids = output.token_ids if self._body.return_token_ids else None
        return scores, output.finish_reason, output.stop_reason, token_ids

    def _scored(self, token_id: int, entries: dict[int, Logprob]) -> TokenLogprob:
        count = self._body.top_logprobs or 0
        top = [TopLogprob(*self._token(*each)) for each in by_rank(entries)[: None if count == -1 else count]]
        return TokenLogprob(*self._token(token_id, entries[token_id]), top)

    def _token(self, token_id: int, entry: Logprob) -> tuple[str, float, list[int]]:
        label = token_label(self._tokenizer, token_id, as_id=self._as_ids)
        return label, finite(entry.logprob), list(self._tokenizer.token_bytes(token_id))
