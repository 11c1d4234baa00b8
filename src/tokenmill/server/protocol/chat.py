"""/v1/chat/completions"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from tokenmill import checks
from tokenmill.api.intake import required
from tokenmill.errors import ValidationError
from tokenmill.outputs import CompletionOutput, Logprob, PromptLogprobs, RequestOutput
from tokenmill.server.events import Finish, fold
from tokenmill.server.generation import Generation, Writer
from tokenmill.server.protocol import common, conversation
from tokenmill.server.protocol.chat_messages import ChatDelta, ChatMessage, deltas_of, message_of
from tokenmill.server.protocol.common import Envelope, GenerationFields, Usage, by_rank, finite, token_label
from tokenmill.server.service import Service
from tokenmill.server.turn import AdmittedTurn, Turn, admit_turn
from tokenmill.text.messages import read_conversation, text_of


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
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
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
    max_tokens = None
    for name in ("max_tokens", "max_completion_tokens"):  # the second wins
        if (asked := getattr(body, name)) is not None:
            max_tokens = common.checked_max_tokens(service, name, asked)
    turn = Turn(
        messages=body.messages,
        fields=body,
        max_tokens=max_tokens,
        top_logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=body.tools,
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls is not False,
        thinking=service.chat_thinking,
        shows_thinking=body.include_reasoning is not False,
        reasoning_effort=body.reasoning_effort,
        variables={"documents": body.documents} if body.documents else {},
        chat_template=body.chat_template,
        chat_template_kwargs=body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
    admitted = admit_turn(service, headers, turn, common.reply_id("chatcmpl", body, headers))
    return Generation([admitted.request], _Writer(service, body, admitted), bool(body.stream))


def _check_combinations(body: ChatRequest) -> None:
    if body.function_call not in (None, "none", "auto"):
        raise ValidationError("function_call is not supported. Remove it.", parameter="function_call")
    if body.top_logprobs and not body.logprobs:
        raise ValidationError("top_logprobs needs logprobs. Set logprobs to true.", parameter="top_logprobs")
    if body.stream and body.prompt_logprobs is not None:
        raise ValidationError("prompt_logprobs cannot be streamed. Set stream to false.", parameter="prompt_logprobs")


class _Writer(Writer):
    def __init__(self, service: Service, body: ChatRequest, turn: AdmittedTurn) -> None:
        self._body = body
        self._turn = turn
        self._is_plain = turn.shape.is_plain  # each delta is one text event
        self._splits_thinking = service.chat_thinking is not None
        self._envelope = Envelope(service, body, turn.request.id, [turn.request])
        self._tokenizer = required(service.engine.tokenizer, "Chat")
        self._as_ids = common.labels_are_ids(service, body)
        self._has_begun = False
        (last,) = read_conversation(body.messages[-1:], take_image=lambda *_: None)
        self._role: str = service.args.response_role if body.add_generation_prompt else last["role"]
        is_echoed = body.echo and last["role"] == self._role
        self._echoed: str = text_of(last) if is_echoed else ""
        checks.text("messages", self._role + self._echoed)  # a template may have left them out of the prompt

    def whole(self, outputs: Sequence[RequestOutput]) -> ChatCompletion:
        (output,) = outputs
        self._envelope.count(0, output)
        choices = [self._whole_choice(output, each) for each in output.outputs]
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
            if self._is_plain:
                choice = ChatChunkChoice(each.index, ChatDelta(content=each.text), *self._details(each))
                chunks.append(self._chunk(choice))
            else:
                chunks += map(self._chunk, self._parsed_choices(delta, each))
        return chunks

    def last_events(self) -> Iterator[ChatChunk]:
        if self._envelope.ends_with_usage:
            yield ChatChunk(*self._envelope.fields, [], self._envelope.usage())

    def _whole_choice(self, output: RequestOutput, each: CompletionOutput) -> ChatChoice:
        parts, finish = fold(self._turn.events(output, each))
        message = message_of(self._role, self._echoed, parts, with_reasoning=self._splits_thinking)
        choice = ChatChoice(each.index, message, *self._details(each))
        choice.finish_reason = self._reason(finish)
        return choice

    def _parsed_choices(self, delta: RequestOutput, each: CompletionOutput) -> list[ChatChunkChoice]:
        """The last has the delta's logprobs and ids. A finish comes alone, as clients close their calls on it."""
        events = self._turn.events(delta, each)
        choices = [ChatChunkChoice(each.index, one) for one in deltas_of(events)]
        scores, _, stop_reason, token_ids = self._details(each)
        if events and isinstance(finish := events[-1], Finish):
            choices.append(ChatChunkChoice(each.index, ChatDelta(), None, self._reason(finish), stop_reason))
        if scores or token_ids:
            choices = choices or [ChatChunkChoice(each.index, ChatDelta())]
            choices[-1].logprobs, choices[-1].token_ids = scores, token_ids
        return choices

    def _reason(self, finish: Finish) -> str:
        is_named = isinstance(self._body.tool_choice, dict)
        return "stop" if is_named and finish.reason == "tool_calls" else finish.reason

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
