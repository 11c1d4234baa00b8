"""vLLM's import paths under `vllm.usage`: re-exports only."""
