"""How a model that does not generate turns hidden states into its results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pooler:
    is_encoder: bool = False  # every token sees every other, so a prompt is one chunk and nothing of it is kept
