"""Which of a job's bad words its next token could complete, found without going through them all."""

from collections.abc import Sequence
from typing import TypeAlias

Word: TypeAlias = tuple[int, ...]


class BadWords:
    """Words are looked up by the last token that the host knows, which pending tokens may follow."""

    def __init__(self, words: tuple[Word, ...]) -> None:
        self._words = words
        # By the number of pending tokens, then by the word's token before those, or None if it begins after it.
        self._indices: dict[int, dict[int | None, list[Word]]] = {}

    def candidates(self, history: Sequence[int]) -> list[Word]:
        """All that the history could complete, and a few others. It begins with a known token."""
        num_pending = 0
        while (last_known := history[-1 - num_pending]) < 0:
            num_pending += 1
        if (index := self._indices.get(num_pending)) is None:
            index = self._indices[num_pending] = {}
            for word in self._words:
                index.setdefault(word[-2 - num_pending] if len(word) > 1 + num_pending else None, []).append(word)
        return [*index.get(None, ()), *index.get(last_known, ())]
