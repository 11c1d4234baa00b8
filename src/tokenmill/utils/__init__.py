"""vLLM's `vllm.utils`."""

from tokenmill.compat.helpers import random_uuid

__all__ = ["random_uuid"]
