"""vLLM's `vllm.exceptions`."""

from tokenmill.errors import ValidationError as VLLMValidationError

__all__ = ["VLLMValidationError"]
