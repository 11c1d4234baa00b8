"""Options, hub files, and the shapes of the model families. Nothing here imports torch."""

from tokenmill.config.pooler import PoolerConfig  # where vLLM has it

__all__ = ["PoolerConfig"]
