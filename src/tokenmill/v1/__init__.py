"""vLLM's import paths under `vllm.v1`: re-exports only."""
