"""`vllm.distributed.weight_transfer.packed_tensor`."""

from tokenmill.compat.weight_transfer import refuse_transfer as packed_nccl_broadcast_producer

__all__ = ["packed_nccl_broadcast_producer"]
