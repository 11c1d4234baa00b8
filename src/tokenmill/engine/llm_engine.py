"""vLLM's `vllm.engine.llm_engine`."""

from tokenmill.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
