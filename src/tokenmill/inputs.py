"""vLLM's `vllm.inputs`."""

from tokenmill.api.prompts import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
