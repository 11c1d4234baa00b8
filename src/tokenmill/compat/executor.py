"""vLLM's `model_executor.driver_worker.model_runner.model`, down which trainers reach to replace weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Weights = Iterable[tuple[str, Any]]


class Executor:
    """One object stands for every link of that chain, and has nothing else of theirs."""

    def __init__(self, load_weights: Callable[[Weights], None]) -> None:
        self._load_weights = load_weights

    @property
    def driver_worker(self) -> "Executor":
        return self

    @driver_worker.deleter
    def driver_worker(self) -> None:
        """Scripts delete a link of the chain before the engine. The memory returns with the engine."""

    worker = model_runner = model = driver_worker

    def load_weights(self, weights: Weights) -> set[str]:
        """Returns their names."""
        names = set()

        def noted() -> Iterator[tuple[str, Any]]:
            for name, tensor in weights:
                names.add(name)
                yield name, tensor

        self._load_weights(list(noted()) if isinstance(weights, list | tuple) else noted())  # a list is checked whole
        return names

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"Tokenmill has no vLLM workers, so no {name!r} here; of their methods, only load_weights."
        )
