"""vLLM's `vllm.v1.engine.async_llm`."""

from tokenmill.api.async_llm import AsyncLLM

__all__ = ["AsyncLLM"]
