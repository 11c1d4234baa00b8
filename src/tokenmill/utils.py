"""vLLM's `vllm.utils`."""

from tokenmill.compat import random_uuid

__all__ = ["random_uuid"]
