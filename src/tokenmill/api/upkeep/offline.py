"""The methods of `LLM` and `LLMEngine` for training loops. docs/training.md has the rules."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill.api.blocking import BlockingEngine
from tokenmill.api.local import LocalEngine
from tokenmill.api.upkeep import orders
from tokenmill.config.parallel import num_ranks


class TrainingMethods:
    _local: LocalEngine | BlockingEngine
    _lock: threading.RLock

    def load_weights(self, source: orders.WeightSource) -> None:
        """Replaces weights in place, and empties the prefix cache. Unfinished requests end on the old ones first.

        `source` is a folder, a model's name, or all or some of the model's tensors by transformers' names: a mapping,
        or pairs. They are copied before this returns.
        """
        with self._lock:
            self._local.obey(orders.to_load(source, self._local.config))

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[None]:
        """Only for vLLM's "reload_weights", which is `load_weights`. With no arguments it reloads the first weights."""
        self.load_weights(orders.reloaded_source(method, timeout, args, kwargs, self._local.config))
        return [None] * num_ranks(self._local.config.args)

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Gives back the cache's memory. Level 1 moves the weights to the host's memory, and level 2 discards them.

        Unfinished requests are aborted, or with `mode="wait"` finish first.
        """
        with self._lock:
            self._local.obey(orders.to_sleep(level, mode), abort=mode == "abort")

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Takes memory again for "weights", for "kv_cache", or by default for both."""
        waking = orders.to_wake(tags)
        with self._lock:
            if self.is_sleeping():
                self._local.obey(waking)

    def is_sleeping(self) -> bool:
        """Until both the weights and the cache are awake."""
        with self._lock:
            return self._local.outcome.sleep_level > 0
