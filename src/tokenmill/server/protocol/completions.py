"""/v1/completions"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenmill import checks
from tokenmill.api.intake import Request, required
from tokenmill.api.prompts import split_prompts
from tokenmill.outputs import CompletionOutput, PromptLogprobs, RequestOutput
from tokenmill.server import limits
from tokenmill.server.generation import Generation, Writer
from tokenmill.server.protocol import common
from tokenmill.server.protocol.common import Envelope, GenerationFields, Usage
from tokenmill.server.protocol.completion_logprobs import CompletionLogprobs, Scorer
from tokenmill.server.service import Service
from tokenmill.text.detokenizer import Detokenizer

DEFAULT_MAX_TOKENS = 16


class CompletionRequest(GenerationFields, kw_only=True):
    prompt: Annotated[str | list[int | str | list[int]], Meta(description="Text, token ids, or a list of either.")]
    logprobs: int | None = None
    suffix: str | None = None
    prompt_embeds: Any = None


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    stop_reason: int | str | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Struct):
    """A whole reply, or a chunk of a stream."""

    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | UnsetType = UNSET
    object: Literal["text_completion"] = "text_completion"


def prepare(service: Service, headers: Mapping[str, str], body: CompletionRequest) -> Generation:
    service.check_model(body.model)
    common.refuse_unsupported(body, "suffix", "prompt_embeds")
    if body.echo:
        required(service.engine.tokenizer, "echo")
    listed = split_prompts(body.prompt)
    if not 0 < len(listed) <= limits.MAX_PROMPTS:
        raise checks.refusal("prompt", f"1 to {limits.MAX_PROMPTS} prompts", len(listed))
    prompts = [{"prompt" if isinstance(each, str) else "prompt_token_ids": each} for each in listed]

    max_tokens = DEFAULT_MAX_TOKENS
    if body.max_tokens is not None:
        max_tokens = common.checked_max_tokens(service, "max_tokens", body.max_tokens, lowest=0 if body.echo else 1)
    # To score a prompt alone, one token is drawn and dropped.
    params = common.sampling_params(service, body, max_tokens=max_tokens or 1, logprobs=body.logprobs)
    if body.echo and params.logprobs is not None:
        counts = (params.logprobs, params.prompt_logprobs or 0)
        params.prompt_logprobs = -1 if -1 in counts else max(counts)

    request_id = common.reply_id("cmpl", body, headers)
    with common.naming_fields(prompt_token_ids="prompt"):
        requests = common.admit(service, body, headers, prompts, params, request_id=request_id, add_special_tokens=True)
    writer = _Writer(service, body, Envelope(service, body, request_id, requests), requests)
    return Generation(requests, writer, bool(body.stream))


@dataclass
class _Prompt:
    request: Request
    echoed: str
    logprobs: PromptLogprobs | None = None  # they come once, and every choice needs them


class _Writer(Writer):
    """A whole reply is written as one delta that holds everything."""

    def __init__(
        self, service: Service, body: CompletionRequest, envelope: Envelope, requests: Sequence[Request]
    ) -> None:
        self._body = body
        self._envelope = envelope
        self._tokenizer = service.engine.tokenizer
        self._as_ids = common.labels_are_ids(service, body)
        self._params = requests[0].params
        self._prompts = [_Prompt(request, self._prompt_text(request) if body.echo else "") for request in requests]
        self._begun: set[int] = set()  # indices of choices
        self._scorers: dict[int, Scorer] = {}

    def whole(self, outputs: Sequence[RequestOutput]) -> Completion:
        choices = [choice for index, output in enumerate(outputs) for choice in self._choices(index, output)]
        return Completion(*self._envelope.fields, choices, self._envelope.usage())

    def events(self, prompt_index: int, delta: RequestOutput) -> list[Completion]:
        envelope = self._envelope
        choices = self._choices(prompt_index, delta)
        return [Completion(*envelope.fields, [choice], envelope.running_usage()) for choice in choices]

    def last_events(self) -> Iterator[Completion]:
        if self._envelope.ends_with_usage:
            yield Completion(*self._envelope.fields, [], self._envelope.usage())

    def _choices(self, prompt_index: int, output: RequestOutput) -> list[CompletionChoice]:
        prompt = self._prompts[prompt_index]
        prompt.logprobs = prompt.logprobs or output.prompt_logprobs
        if self._body.max_tokens == 0:
            nothing = [CompletionOutput(each.index, "", [], None, [], "length") for each in output.outputs]
            output = replace(output, outputs=nothing)
        self._envelope.count(prompt_index, output)
        return [self._choice(prompt_index * self._params.n + each.index, prompt, each) for each in output.outputs]

    def _choice(self, index: int, prompt: _Prompt, output: CompletionOutput) -> CompletionChoice:
        scores = None if self._params.logprobs is None else CompletionLogprobs([], [], [], [])
        choice = CompletionChoice(index, output.text, scores, output.finish_reason, output.stop_reason)
        if index not in self._begun:
            self._begun.add(index)
            self._begin(choice, prompt)
        if scores is not None:
            self._scorers[index].add_output(scores, output.token_ids, output.logprobs or [])
        if self._body.return_token_ids:
            choice.token_ids = output.token_ids
        return choice

    def _begin(self, choice: CompletionChoice, prompt: _Prompt) -> None:
        """Puts in what concerns the prompt."""
        body, token_ids, echoed = self._body, prompt.request.jobs[0].prompt_token_ids, prompt.echoed
        choice.text = echoed + choice.text
        choice.prompt_token_ids = token_ids if body.return_token_ids else None
        if body.prompt_logprobs is not None:
            choice.prompt_logprobs = common.finite_prompt_logprobs(prompt.logprobs)
        if choice.logprobs is not None:
            scorer = self._scorers[choice.index] = Scorer(self._tokenizer, prompt.request, len(echoed), self._as_ids)
            if body.echo and prompt.logprobs:  # a request that was aborted early has none
                scorer.add_prompt(choice.logprobs, prompt.logprobs, echoed)

    def _prompt_text(self, request: Request) -> str:
        if request.prompt is not None and self._params.truncate_prompt_tokens is None:
            return request.prompt
        # Not the tokenizer's decode: ids may end inside a character, which the output then completes.
        detokenizer = Detokenizer(required(self._tokenizer, "echo"), [], skip_special_tokens=False)
        return "".join(map(detokenizer.add, request.jobs[0].prompt_token_ids))
