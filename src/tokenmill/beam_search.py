"""vLLM's `vllm.beam_search`."""

from tokenmill.beams import BeamSearchOutput, BeamSearchSequence

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]
