"""vLLM's `vllm.v1.engine.exceptions`."""

from tokenmill.errors import EngineDeadError

__all__ = ["EngineDeadError"]
