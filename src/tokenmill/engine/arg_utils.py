"""vLLM's `vllm.engine.arg_utils`."""

from tokenmill.api.async_llm import AsyncEngineArgs
from tokenmill.config.options import EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
