"""vLLM's `vllm.entrypoints.generate.beam_search.utils`."""

from tokenmill.beams import BeamSearchOutput, BeamSearchSequence

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]
