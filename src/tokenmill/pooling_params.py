"""vLLM's `vllm.pooling_params`."""

from tokenmill.pooled import PoolingParams

__all__ = ["PoolingParams"]
