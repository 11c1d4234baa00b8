"""vLLM's import paths under `vllm.v1.engine`: re-exports only."""
