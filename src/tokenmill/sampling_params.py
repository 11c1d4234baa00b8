"""vLLM's `vllm.sampling_params`."""

from tokenmill.params import RequestOutputKind, SamplingParams

__all__ = ["RequestOutputKind", "SamplingParams"]
