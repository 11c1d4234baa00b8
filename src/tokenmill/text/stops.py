"""Stop strings, sought in text that arrives in pieces."""

import functools
from collections.abc import Sequence

_ENDING = 4  # characters


class _Index:
    """Stop strings by their last few characters, so that the time to seek them hardly depends on their number."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.longest = max(map(len, stops))
        self.last_characters = frozenset(stop[-1] for stop in stops)
        self._by_ending: dict[str, list[tuple[int, str]]] = {}
        for place, stop in enumerate(stops):
            self._by_ending.setdefault(stop[-_ENDING:], []).append((place, stop))
        self._sizes = set(map(len, self._by_ending))

    def ending_at(self, text: str, end: int) -> str | None:
        """The first listed of those with which `text[:end]` ends."""
        alike = [
            each for size in self._sizes if size <= end for each in self._by_ending.get(text[end - size : end], ())
        ]
        matches = [(place, stop) for place, stop in alike if text.endswith(stop, 0, end)]
        return min(matches)[1] if matches else None


_index_of = functools.lru_cache(8)(_Index)  # the prompts of a call, and the choices of a request, share one


class StopStrings:
    """Lets text through up to the first stop string. What it has let through is never part of an excluded match."""

    def __init__(self, stops: Sequence[str], *, include_match: bool) -> None:
        self.match: str | None = None
        self._index = _index_of(tuple(stops))
        self._include_match = include_match
        self._tail_length = self._index.longest - 1
        self._tail = ""  # the latest text, in which a match may have begun; held back unless matches are included

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain. Sets `match` if a stop string ends within `piece`."""
        window = self._tail + piece
        first_unsent = len(self._tail) if self._include_match else 0
        if may_stop and not self._index.last_characters.isdisjoint(piece) and (found := self._first_to_end(window)):
            end, self.match = found
            self._tail = ""
            return window[first_unsent : end if self._include_match else end - len(self.match)]
        cut = max(0, len(window) - self._tail_length)
        self._tail = window[cut:]
        return piece if self._include_match else window[:cut]

    def finish(self) -> str:
        """The text still held back, once no more can come."""
        return "" if self._include_match else self._tail

    def _first_to_end(self, window: str) -> tuple[int, str] | None:
        """Of the matches that end past the tail, the first to end, and of those the first listed."""
        for end in range(len(self._tail) + 1, len(window) + 1):
            if window[end - 1] in self._index.last_characters and (stop := self._index.ending_at(window, end)):
                return end, stop
        return None
