"""vLLM's `vllm.logprobs`."""

from tokenmill.outputs import Logprob, PromptLogprobs, SampleLogprobs

__all__ = ["Logprob", "PromptLogprobs", "SampleLogprobs"]
