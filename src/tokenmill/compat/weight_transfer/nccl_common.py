"""`vllm.distributed.weight_transfer.nccl_common`."""

from tokenmill.compat.weight_transfer import refuse_transfer as trainer_init

__all__ = ["trainer_init"]
