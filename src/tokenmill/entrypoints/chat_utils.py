"""vLLM's `vllm.entrypoints.chat_utils`."""

from tokenmill.compat.tokenizers import resolve_chat_template as resolve_hf_chat_template

__all__ = ["resolve_hf_chat_template"]
