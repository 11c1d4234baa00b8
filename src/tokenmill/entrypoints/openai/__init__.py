"""vLLM's import paths under `vllm.entrypoints.openai`: re-exports only."""
