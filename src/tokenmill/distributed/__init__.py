"""vLLM's import paths under `vllm.distributed`: re-exports only."""
