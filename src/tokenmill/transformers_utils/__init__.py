"""vLLM's import paths under `vllm.transformers_utils`: re-exports only."""
