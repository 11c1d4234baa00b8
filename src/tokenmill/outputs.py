"""What a request returns, under vLLM's names."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

from tokenmill.lora_request import LoRARequest
from tokenmill.plan import FinishReason

if TYPE_CHECKING:
    from torch import Tensor

_Output = TypeVar("_Output")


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


@dataclass
class PoolingOutput:
    """A vector, or with a token task a row for each token."""

    raw: bytes  # float32, row after row
    shape: tuple[int, ...]

    @cached_property
    def data(self) -> "Tensor":
        """A tensor, as in vLLM. A front imports torch only if its caller reads this."""
        torch = import_module("torch")
        flat: Tensor = torch.frombuffer(bytearray(self.raw), dtype=torch.float32) if self.raw else torch.empty(0)
        return flat.view(self.shape)

    def tolist(self) -> list[Any]:
        return memoryview(self.raw).cast("f", self.shape).tolist() if self.raw else []

    def __repr__(self) -> str:
        return f"PoolingOutput(shape={self.shape})"


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"

    @staticmethod
    def from_base(output: PoolingOutput) -> "EmbeddingOutput":
        return EmbeddingOutput(output.tolist())


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)

    @staticmethod
    def from_base(output: PoolingOutput) -> "ClassificationOutput":
        return ClassificationOutput(output.tolist())


@dataclass(slots=True)
class ScoringOutput:
    score: float

    @staticmethod
    def from_base(output: PoolingOutput) -> "ScoringOutput":
        (score,) = output.tolist()
        return ScoringOutput(score)


@dataclass
class PoolingRequestOutput(Generic[_Output]):
    """A prompt and its one result."""

    request_id: str
    outputs: _Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput[PoolingOutput]) -> "EmbeddingRequestOutput":
        return EmbeddingRequestOutput(base.request_id, EmbeddingOutput.from_base(base.outputs), *_rest(base))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput[PoolingOutput]) -> "ClassificationRequestOutput":
        return ClassificationRequestOutput(base.request_id, ClassificationOutput.from_base(base.outputs), *_rest(base))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @staticmethod
    def from_base(base: PoolingRequestOutput[PoolingOutput]) -> "ScoringRequestOutput":
        return ScoringRequestOutput(base.request_id, ScoringOutput.from_base(base.outputs), *_rest(base))


def _rest(base: PoolingRequestOutput[PoolingOutput]) -> tuple[list[int], int, bool]:
    return base.prompt_token_ids, base.num_cached_tokens, base.finished
