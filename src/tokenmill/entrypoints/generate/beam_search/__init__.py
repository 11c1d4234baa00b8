"""vLLM's import paths under `vllm.entrypoints.generate.beam_search`: re-exports only."""
