"""Stop strings, sought in text that arrives in pieces."""

from collections.abc import Sequence


class StopStrings:
    """Lets text through up to the first stop string. What it has let through is never part of an excluded match."""

    def __init__(self, stops: Sequence[str], *, include_match: bool) -> None:
        self.match: str | None = None
        self._stops = stops
        self._include_match = include_match
        self._last_characters = frozenset(stop[-1] for stop in stops)
        self._tail_length = max(map(len, stops)) - 1
        self._tail = ""  # the latest text, in which a match may have begun; held back unless matches are included

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now certain. Sets `match` if a stop string ends within `piece`."""
        window = self._tail + piece
        first_unsent = len(self._tail) if self._include_match else 0
        if may_stop and not self._last_characters.isdisjoint(piece) and (found := self._first_to_end(window)):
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
        matches = (
            (start + len(stop), stop)
            for stop in self._stops
            if (start := window.find(stop, max(0, len(self._tail) - len(stop) + 1))) >= 0
        )
        return min(matches, key=lambda match: match[0], default=None)
