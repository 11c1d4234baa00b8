"""What completions and chat share: sampling fields, request ids and usage."""

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import EllipsisType
from typing import Annotated, Any, Literal, Protocol

from msgspec import UNSET, Meta, Struct, UnsetType

from tokenmill import checks
from tokenmill.api.intake import Request
from tokenmill.api.prompts import Tokenization
from tokenmill.errors import ValidationError
from tokenmill.outputs import Logprob, PromptLogprobs, RequestOutput
from tokenmill.params import SamplingParams, beam_width, not_with_beams
from tokenmill.server import limits
from tokenmill.server.protocol.constraints import ConstraintFields, constraint_field, structured_outputs_of
from tokenmill.server.service import Service
from tokenmill.structured import KINDS
from tokenmill.text.messages import not_text
from tokenmill.text.thinking import ThinkingFormat
from tokenmill.text.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0  # stands for anything lower, since JSON has no infinity


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class SamplingFields(ConstraintFields, kw_only=True):
    """Each of its own is the field of SamplingParams with its name. Null or absent takes the model's default."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    min_tokens: int | None = None
    stop: str | Annotated[list[str], Meta(max_length=limits.MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_STOP_TOKEN_IDS)] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None
    best_of: int | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    thinking_token_budget: int | None = None


class GenerationFields(SamplingFields, kw_only=True):
    model: str | None = None
    max_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: str | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    # These are declared so that they can be refused. A field that is not declared is ignored.
    logits_processors: Any = None
    kv_transfer_params: Any = None
    vllm_xargs: Any = None
    logprob_token_ids: Any = None
    repetition_detection: Any = None
    watermarking: Any = None
    media_io_kwargs: Any = None
    multi_modal_data: Any = None
    images: Any = None


_UNSUPPORTED = (
    "logits_processors",
    "kv_transfer_params",
    "vllm_xargs",
    "logprob_token_ids",
    "repetition_detection",
    "watermarking",
    "media_io_kwargs",
)
_ASKED_FOR_WHEN_EMPTY = ("web_search_options",)  # {} asks for a default search
_SAMPLING_NAMES = [name for name in SamplingFields.__struct_fields__ if name not in ConstraintFields.__struct_fields__]


def refuse_unsupported(body: GenerationFields, *more_names: str) -> None:
    """A field that would change the reply is never dropped in silence."""
    for name in ("multi_modal_data", "images"):
        if getattr(body, name):
            raise not_text(name, name)
    for name in (*_UNSUPPORTED, *more_names):
        if getattr(body, name) or (name in _ASKED_FOR_WHEN_EMPTY and getattr(body, name) is not None):
            raise ValidationError(f"{name} is not supported. Remove it.", parameter=name)


def sampling_params(service: Service, body: GenerationFields, **decided: Any) -> SamplingParams:
    given = {name: value for name in _SAMPLING_NAMES if (value := getattr(body, name)) is not None}
    given["structured_outputs"] = structured_outputs_of(body)
    if given.get("stop") == "":  # some clients send it for none
        del given["stop"]
    if body.logit_bias:  # from_optional clamps too, but only what SamplingParams takes
        given["logit_bias"] = {token: min(bias, 100.0) for token, bias in body.logit_bias.items()}
    if not body.use_beam_search:
        return SamplingParams.from_optional(**service.engine.config.generation.sampling_defaults | given | decided)
    if (given | decided)["structured_outputs"] is not None:
        raise not_with_beams(constraint_field(body) or "tool_choice")
    return SamplingParams.from_optional(**given | decided)  # the model's defaults are for sampling


def checked_max_tokens(service: Service, name: str, asked: int, lowest: int = 1) -> int:
    """More than the prompt leaves room for is clamped later. More than the whole context is a mistake."""
    if asked > (context := service.engine.max_model_len):
        raise checks.refusal(name, f"at most the model's maximum context length, {context}", asked)
    return checks.integer(name, asked, lowest, context)


class _Named(Protocol):
    request_id: str | None


def reply_id(prefix: str, body: _Named, headers: Mapping[str, str]) -> str:
    chosen = headers.get("x-request-id") or body.request_id
    if chosen and not (chosen.isprintable() and len(chosen) <= limits.MAX_REQUEST_ID_CHARACTERS):
        raise checks.refusal("request_id", f"at most {limits.MAX_REQUEST_ID_CHARACTERS} printable characters", chosen)
    return f"{prefix}-{chosen or uuid.uuid4().hex}"


@contextmanager
def naming_fields(**field_of_parameter: str) -> Iterator[None]:
    """Puts a refusal under the name that the route has for its cause."""
    try:
        yield
    except ValidationError as error:
        error.parameter = field_of_parameter.get(error.parameter or "", error.parameter)
        raise


def admit(
    service: Service,
    body: GenerationFields,
    headers: Mapping[str, str],
    prompts: Sequence[dict[str, Any]],
    params: SamplingParams,
    *,
    request_id: str,
    add_special_tokens: bool,
    thinking: ThinkingFormat | EllipsisType | None = ...,
) -> list[Request]:
    """`add_special_tokens` is the route's default. Constraints start after `thinking`, by default the engine's."""
    count = len(prompts)
    service.check_room(count * (beam_width(params) or params.n))
    if (size := count * params.n * sum(map(len, params.bad_words or ()))) > limits.MAX_BAD_WORD_CHARACTERS:
        raise checks.refusal("bad_words", f"at most {limits.MAX_BAD_WORD_CHARACTERS} characters over all choices", size)
    if body.add_special_tokens is not None:
        add_special_tokens = body.add_special_tokens
    tokenization = Tokenization(add_special_tokens, truncation_side=body.truncation_side)
    salted = [prompt | {"cache_salt": body.cache_salt} for prompt in prompts]
    with naming_fields(**dict.fromkeys(KINDS, constraint_field(body) or "tools")):
        requests = service.engine.intake.admit(
            salted, [params] * count, [body.priority or 0] * count, tokenization, thinking=thinking
        )
    _check_prompt_scores(requests, "logprobs" if body.prompt_logprobs is None else "prompt_logprobs")
    adapter = service.check_model(body.model)
    return labelled([request.using(adapter) for request in requests], request_id, headers)


def labelled(requests: Sequence[Request], request_id: str, headers: Mapping[str, str]) -> list[Request]:
    """With the reply's id, and with what the headers say of tracing and replicas."""
    trace_headers = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
    replica = _pinned_replica(headers)
    return [
        replace(
            request,
            id=request_id if len(requests) == 1 else f"{request_id}-{index}",
            trace_headers=trace_headers,
            replica=replica,
        )
        for index, request in enumerate(requests)
    ]


def _pinned_replica(headers: Mapping[str, str]) -> int | None:
    if (text := headers.get("x-data-parallel-rank")) is None:
        return None
    try:
        return int(text)
    except ValueError:
        raise checks.refusal("data_parallel_rank", "an integer, in the header X-data-parallel-rank", text) from None


def _check_prompt_scores(requests: Sequence[Request], field: str) -> None:
    """One sequence is never refused: it cannot be split, and the context and --max-logprobs bound it."""
    jobs = [job for request in requests for job in request.jobs]
    if len(jobs) == 1 or (num_likeliest := jobs[0].sampling.prompt_logprobs) is None:
        return
    if (asked := sum(len(job.prompt_token_ids) for job in jobs) * (num_likeliest + 1)) > limits.MAX_PROMPT_SCORES:
        raise ValidationError(
            f"The reply would hold {asked} logprobs of prompt tokens, and the limit is {limits.MAX_PROMPT_SCORES}. "
            f"Lower {field} or n, or send fewer prompts.",
            parameter=field,
        )


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None


class Envelope:
    """What stands around the choices of every reply and chunk: the id, the time, the model and the usage."""

    def __init__(self, service: Service, body: GenerationFields, request_id: str, requests: Sequence[Request]) -> None:
        self.fields = (request_id, int(time.time()), service.model_name_of(requests[0]))
        options, forced = body.stream_options or StreamOptions(), service.args.enable_force_include_usage
        self.ends_with_usage = bool(options.include_usage or forced)
        self._continuous = forced or (options.include_usage and options.continuous_usage_stats)
        self._detailed = service.args.enable_prompt_tokens_details
        self._num_prompt = sum(len(request.jobs[0].prompt_token_ids) for request in requests)
        self._num_generated = 0
        self._num_cached = [0] * len(requests)

    def count(self, prompt_index: int, output: RequestOutput) -> None:
        """Takes each output once, whole or delta."""
        self._num_cached[prompt_index] = output.num_cached_tokens
        for choice in output.outputs:
            self._num_generated += len(choice.token_ids)

    def usage(self) -> Usage:
        details = PromptTokensDetails(sum(self._num_cached)) if self._detailed else None
        return Usage(self._num_prompt, self._num_generated, self._num_prompt + self._num_generated, details)

    def running_usage(self) -> Usage | UnsetType:
        return self.usage() if self._continuous else UNSET


def finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def finite_prompt_logprobs(positions: PromptLogprobs | None) -> PromptLogprobs | None:
    return positions and [
        entries and {token: Logprob(finite(e.logprob), e.rank, e.decoded_token) for token, e in entries.items()}
        for entries in positions
    ]


def by_rank(entries: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(entries.items(), key=lambda item: item[1].rank or 0)


def token_label(tokenizer: Tokenizer | None, token_id: int, *, as_id: bool) -> str:
    return f"token_id:{token_id}" if as_id or tokenizer is None else tokenizer.token_text(token_id)


def labels_are_ids(service: Service, body: GenerationFields) -> bool:
    chosen = body.return_tokens_as_token_ids
    return service.args.return_tokens_as_token_ids if chosen is None else chosen
