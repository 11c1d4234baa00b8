"""What `beam_search` takes and gives, under vLLM's names."""

from dataclasses import dataclass

from tokenmill import checks
from tokenmill.lora_request import LoRARequest
from tokenmill.outputs import SampleLogprobs
from tokenmill.params import MAX_BEAM_WIDTH, SamplingParams, correcting_misspellings
from tokenmill.plan import FinishReason
from tokenmill.structured import StructuredOutputsParams


@correcting_misspellings("a parameter of beam search")
@dataclass
class BeamSearchParams:
    """See docs/beam-search.md for each field."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None  # declared so that it can be refused

    def __post_init__(self) -> None:
        as_sampling_params(self, 0)


def as_sampling_params(params: object, max_logprobs: int) -> SamplingParams:
    """As in vLLM, its logprobs are the tokens that each beam offered; but no more than the engine's limit."""
    if not isinstance(params, BeamSearchParams):
        raise checks.refusal("params", "a BeamSearchParams", params)
    fields = vars(params).copy()
    width = checks.integer("beam_width", fields.pop("beam_width"), 1, MAX_BEAM_WIDTH)
    logprobs = 2 * width if max_logprobs == -1 else min(2 * width, max_logprobs)
    return SamplingParams(n=width, use_beam_search=True, logprobs=logprobs, **fields)


@dataclass
class BeamSearchSequence:
    """`tokens` and `text` begin with the prompt, and end with any stop token. The logprobs are the new tokens'."""

    tokens: list[int]
    logprobs: SampleLogprobs
    lora_request: LoRARequest | None = None
    cum_logprob: float = 0.0
    text: str | None = None  # None with skip_tokenizer_init
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # best first
