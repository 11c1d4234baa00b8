"""The one request behind every API of conversations. An API makes a Turn, and writes out its events."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from tokenmill.api.intake import Request, required
from tokenmill.outputs import CompletionOutput, RequestOutput
from tokenmill.server.events import ChoiceReader, Event, ReplyShape
from tokenmill.server.protocol import common, conversation
from tokenmill.server.protocol.common import GenerationFields
from tokenmill.server.protocol.constraints import structured_outputs_of
from tokenmill.server.service import Service
from tokenmill.server.tools import read_tool_use
from tokenmill.text import harmony
from tokenmill.text.images.prompt import ChatPrompt
from tokenmill.text.thinking import Channels, ThinkingFormat
from tokenmill.text.tokenizer import Tokenizer


@dataclass(kw_only=True)
class Turn:
    """Messages, tools and the choice are spelt as in chat completions, and errors name them so."""

    messages: conversation.Messages
    fields: GenerationFields  # the model, sampling values, the constraint and the like; not max_tokens
    max_tokens: int | None = None  # see common.checked_max_tokens
    top_logprobs: int | None = None  # None is no logprobs at all
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    thinking: ThinkingFormat | None = None  # None leaves any thinking in the text
    shows_thinking: bool = True
    reasoning_effort: str | None = None  # for the template, where it also sets enable_thinking
    variables: dict[str, Any] = field(default_factory=dict)  # for the template; chat_template_kwargs beat them
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class AdmittedTurn:
    def __init__(self, request: Request, shape: ReplyShape, tokenizer: Tokenizer) -> None:
        self.request = request
        self.shape = shape
        self._tokenizer = tokenizer
        self._readers: dict[int, ChoiceReader] = {}

    def events(self, output: RequestOutput, choice: CompletionOutput) -> list[Event]:
        """For one of `output.outputs`. It takes each delta once, or the whole output."""
        if choice.index not in self._readers:
            self._readers[choice.index] = ChoiceReader(self.shape, self._tokenizer)
        return self._readers[choice.index].read(output, choice)


def admit_turn(service: Service, headers: Mapping[str, str], turn: Turn, request_id: str) -> AdmittedTurn:
    service.check_model(turn.fields.model)
    tokenizer, constraints = required(service.engine.tokenizer, "Chat"), service.engine.intake.constraints
    assert constraints is not None
    use = read_tool_use(turn.tools, turn.tool_choice, parallel=turn.parallel_tool_calls)
    prompt = render_turn(service, turn)
    calling, constraint = None, structured_outputs_of(turn.fields)
    thinking, fields = turn.thinking, turn.fields
    tags = [*thinking.tags] if thinking else []
    if use:
        form = use.format_for(service, conversation.template_of(service, turn, has_tools=True), prompt.text)
        calling, constraint = use.reading(form, constraint, tokenizer, constraints.style)
        tags += [*form.triggers, *form.other_tags]
        fields = _stopping_at(form.reply_ends, service, fields, tokenizer)
    if isinstance(thinking, Channels):
        thinking, fields = replace(thinking, is_answer_final=use is None), _for_channels(service, turn, tokenizer)

    max_tokens = turn.max_tokens or service.engine.config.generation.sampling_defaults.get("max_tokens")
    with common.naming_fields(prompt="messages", multi_modal_data="messages", logprobs="top_logprobs"):
        params = common.sampling_params(
            service, fields, max_tokens=max_tokens, logprobs=turn.top_logprobs, structured_outputs=constraint
        )
        (request,) = common.admit(
            *(service, turn.fields, headers, [prompt.read(fields.mm_processor_kwargs)], params),
            request_id=request_id,
            add_special_tokens=False,
            thinking=thinking,
        )
    if kept := tokenizer.special_ids.intersection(map(tokenizer.pipeline.token_to_id, tags)):
        request = replace(request, kept_special_ids=kept)
    shape = ReplyShape(
        thinking=thinking,
        opening=constraints.opening_after(request.jobs[0].prompt_token_ids, thinking),
        shows_thinking=turn.shows_thinking,
        calling=calling,
        must_call=use is not None and use.is_forced,
    )
    return AdmittedTurn(request, shape, tokenizer)


def _for_channels(service: Service, turn: Turn, tokenizer: Tokenizer) -> GenerationFields:
    """Some checkpoints do not list <|call|> among their end tokens, and the template has no switch for thinking."""
    fields = _stopping_at(harmony.REPLY_ENDS, service, turn.fields, tokenizer)
    if turn.reasoning_effort == "none" and fields.thinking_token_budget is None:
        fields = structs.replace(fields, thinking_token_budget=0)
    return fields


def _stopping_at(
    tokens: tuple[str, ...], service: Service, fields: GenerationFields, tokenizer: Tokenizer
) -> GenerationFields:
    listed = service.engine.config.eos_token_ids(tokenizer.eos_token_id)
    if unlisted := set(map(tokenizer.pipeline.token_to_id, tokens)) - {None, *listed}:
        return structs.replace(fields, stop_token_ids=[*(fields.stop_token_ids or ()), *unlisted])
    return fields


def count_prompt_tokens(service: Service, turn: Turn) -> int:
    """Also of a prompt that is too long to run."""
    service.check_model(turn.fields.model)
    read_tool_use(turn.tools, turn.tool_choice, parallel=turn.parallel_tool_calls)
    prompt, adds = render_turn(service, turn), bool(turn.fields.add_special_tokens)
    return len(conversation.token_ids_of(service, prompt, turn.fields.mm_processor_kwargs, add_special_tokens=adds))


def render_turn(service: Service, turn: Turn) -> ChatPrompt:
    service.engine.intake.require_generation()
    variables = turn.variables
    if (effort := turn.reasoning_effort) is not None:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    is_excluded = turn.tool_choice == "none" and service.args.exclude_tools_when_tool_choice_none
    return conversation.render(service, turn, None if is_excluded else turn.tools, **variables)
