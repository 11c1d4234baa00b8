"""What a request returns, under vLLM's names."""

from dataclasses import dataclass
from typing import TypeAlias

from tokenmill.lora_request import LoRARequest
from tokenmill.plan import FinishReason


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before any penalty, bias, temperature or filter."""

    logprob: float
    rank: int | None = None  # 1 is the likeliest token
    decoded_token: str | None = None


# For each position: the token that stands there, then the likeliest tokens, by id.
SampleLogprobs: TypeAlias = list[dict[int, Logprob]]
PromptLogprobs: TypeAlias = list[dict[int, Logprob] | None]  # nothing predicts the first token, so it has None


@dataclass
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: SampleLogprobs | None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the stop string or id that matched; None for the tokenizer's own end token

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestMetrics:
    """When a request reached each stage, in seconds as `time.time()` counts them."""

    arrival_time: float
    first_token_time: float | None = None
    finished_time: float | None = None
    first_scheduled_time: float | None = None


@dataclass
class RequestOutput:
    """A prompt and its choices."""

    request_id: str
    prompt: str | None  # None where the prompt came as token ids alone
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics | None = None
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
