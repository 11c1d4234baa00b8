"""vLLM's import paths under `vllm.entrypoints`: re-exports only."""
