"""vLLM's `vllm.renderers.hf`."""

from tokenmill.compat.tokenizers import resolve_chat_template

__all__ = ["resolve_chat_template"]
