"""vLLM's `vllm.logger`."""

from tokenmill.compat.helpers import init_logger

__all__ = ["init_logger"]
