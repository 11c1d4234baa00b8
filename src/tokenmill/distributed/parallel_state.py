"""vLLM's `vllm.distributed.parallel_state`."""

from tokenmill.compat.helpers import destroy_distributed_environment, destroy_model_parallel

__all__ = ["destroy_distributed_environment", "destroy_model_parallel"]
