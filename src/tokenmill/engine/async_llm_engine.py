"""vLLM's `vllm.engine.async_llm_engine`."""

from tokenmill.api.async_llm import AsyncLLMEngine

__all__ = ["AsyncLLMEngine"]
