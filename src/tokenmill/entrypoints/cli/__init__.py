"""vLLM's import paths under `vllm.entrypoints.cli`: re-exports only."""
