"""vLLM's `vllm.usage.usage_lib`."""

from tokenmill.compat.helpers import UsageContext

__all__ = ["UsageContext"]
