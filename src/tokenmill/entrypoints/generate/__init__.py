"""vLLM's import paths under `vllm.entrypoints.generate`: re-exports only."""
