"""vLLM's `vllm.engine.arg_utils`."""

from tokenmill.config.options import EngineArgs

__all__ = ["EngineArgs"]
