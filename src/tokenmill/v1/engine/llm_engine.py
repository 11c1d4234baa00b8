"""vLLM's `vllm.v1.engine.llm_engine`."""

from tokenmill.api.llm_engine import LLMEngine

__all__ = ["LLMEngine"]
