"""vLLM's import paths under `vllm.lora`: re-exports only."""
