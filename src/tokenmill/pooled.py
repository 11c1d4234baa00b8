"""What a job asks of a model that does not generate."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Pooling:
    task: str
