"""vLLM's `vllm.lora.request`."""

from tokenmill.compat import LoRARequest

__all__ = ["LoRARequest"]
