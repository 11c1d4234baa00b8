"""vLLM's `vllm.sampling_params`."""

from tokenmill.beams import BeamSearchParams
from tokenmill.params import RequestOutputKind, SamplingParams
from tokenmill.structured import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["BeamSearchParams", "GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
