"""vLLM's `vllm.transformers_utils.tokenizer`."""

from tokenmill.compat.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]
