"""vLLM's import paths under `vllm.engine`: re-exports only."""
