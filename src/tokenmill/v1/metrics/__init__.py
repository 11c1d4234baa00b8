"""vLLM's import paths under `vllm.v1.metrics`: re-exports only."""
