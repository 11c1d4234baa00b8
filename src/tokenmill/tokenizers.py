"""vLLM's `vllm.tokenizers`."""

from tokenmill.compat.tokenizers import get_tokenizer

__all__ = ["get_tokenizer"]
