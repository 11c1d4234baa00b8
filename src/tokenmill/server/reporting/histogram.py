"""A histogram of plain counts. prometheus_client's takes two locks and walks its buckets: too slow for every token."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import accumulate


class Histogram:
    __slots__ = ("_bounds", "_counts", "total")

    def __init__(self, bounds: Iterable[float]) -> None:
        self._bounds = [*map(float, bounds), float("inf")]
        self._counts = [0] * len(self._bounds)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        if value > 0:  # the clock may be set back, and Prometheus takes a falling sum for a restart
            self.total += value

    def buckets(self) -> list[tuple[float, int]]:
        """Each bound, with the number of values up to it."""
        return list(zip(self._bounds, accumulate(self._counts), strict=True))
