"""vLLM's import paths under `vllm.renderers`: re-exports only."""
