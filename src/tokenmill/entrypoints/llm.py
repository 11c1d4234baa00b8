"""vLLM's `vllm.entrypoints.llm`."""

from tokenmill.api.llm import LLM

__all__ = ["LLM"]
