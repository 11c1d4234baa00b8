"""vLLM's `vllm.lora.request`."""

from tokenmill.lora_request import LoRARequest

__all__ = ["LoRARequest"]
