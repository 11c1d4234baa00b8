"""vLLM's `vllm.distributed`."""

from tokenmill.compat.helpers import destroy_distributed_environment, destroy_model_parallel

__all__ = ["destroy_distributed_environment", "destroy_model_parallel"]
