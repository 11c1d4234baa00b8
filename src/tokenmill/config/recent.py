"""A cache of bounded size."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """The most recently used values, by digest. The latest stays even if it alone is too large."""

    def __init__(self, capacity: int, size_of: Callable[[_Value], int]) -> None:
        self._capacity, self._size_of = capacity, size_of
        self._values: OrderedDict[bytes, _Value] = OrderedDict()
        self._size = 0

    def get(self, key: bytes) -> _Value | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def clear(self) -> None:
        self._values, self._size = OrderedDict(), 0

    def put(self, key: bytes, value: _Value) -> None:
        if key not in self._values:
            self._values[key] = value
            self._size += self._size_of(value)
        while self._size > self._capacity and len(self._values) > 1:
            self._size -= self._size_of(self._values.popitem(last=False)[1])
