"""Drafts by lookup: where a request's last tokens have occurred before, what followed then may follow again."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import cycle, islice

import numpy as np

from tokenmill.plan import Chunk, Ints, Plan
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.speculation.drafter import Drafter, Offer

SURE_MATCH = 16  # tokens; a longer match is no more likely to go on
_MULTIPLIER = 0x9E3779B1
_WORD = 0xFFFFFFFF


class NgramIndex:
    """Finds the latest earlier occurrence of a growing sequence's end, in a time that hardly depends on its length.

    The n-grams that it starts with are hashed and sorted by NumPy, and later ones go into a dict. Only the shortest
    size, its doublings and the longest are kept. An n-gram is known by its *end*, the position of what follows it.
    """

    def __init__(self, token_ids: Ints, shortest: int, longest: int) -> None:
        self._token_ids = token_ids
        self._shortest, self._longest = shortest, longest
        self._sizes = {min(shortest << doublings, longest) for doublings in range(longest.bit_length() + 1)}
        self._first = self._sorted_entries()
        self._later: dict[int, int] = {}  # ends by hash
        self._next_end = len(token_ids)  # the first that neither holds
        self._distance = 0  # back to the latest match

    def match(self) -> tuple[int, int]:
        """How far back the sequence's last tokens occurred, and how many do. That is (0, 0) if too few."""
        length = len(self._token_ids)
        best = self._matching(self._distance) if self._distance else 0
        if best < self._longest:  # otherwise a copy goes on from its source, whatever else looks alike
            for end in self._earlier_ends():
                if (matching := self._matching(length - end)) > best:
                    best, self._distance = matching, length - end
        return (self._distance, best) if best >= self._shortest else (0, 0)

    def _matching(self, distance: int) -> int:
        token_ids, count = self._token_ids, 0
        most = min(max(self._longest, SURE_MATCH), len(token_ids) - distance)
        while count < most and token_ids[-1 - count] == token_ids[-1 - count - distance]:
            count += 1
        return count

    def _earlier_ends(self) -> Iterator[int]:
        length = len(self._token_ids)
        for end in range(self._next_end, length):
            self._later.update(dict.fromkeys(self._hashes(end), end))
        hashes = self._hashes(length)
        for key in hashes:
            if key in self._later:
                yield self._later[key]
            elif (after := bisect_right(self._first, key << 32 | _WORD)) and self._first[after - 1] >> 32 == key:
                yield self._first[after - 1] & _WORD
            else:
                break  # a longer n-gram would hold this one
        self._next_end = length

    def _hashes(self, end: int) -> list[int]:
        """Of the n-grams with this end, shortest first."""
        hashes, key = [], 0
        for size in range(1, min(self._longest, end) + 1):
            key = (key + self._token_ids[end - size] + 1) * _MULTIPLIER & _WORD
            if size in self._sizes:
                hashes.append(key)
        return hashes

    def _sorted_entries(self) -> memoryview:
        """`hash << 32 | end` for each n-gram that a token follows, with the hashes of `_hashes`."""
        token_ids = np.array(self._token_ids, np.uint32)
        length = len(token_ids)
        keys, entries = np.zeros(length, np.uint32), [np.empty(0, np.uint64)]
        for size in range(1, min(self._longest + 1, length)):
            keys = (keys[1:] + token_ids[: length - size] + np.uint32(1)) * np.uint32(_MULTIPLIER)
            if size in self._sizes:
                entries.append(keys.astype(np.uint64) << np.uint64(32) | np.arange(size, length, dtype=np.uint64))
        return np.sort(np.concatenate(entries)).data


class NgramDrafter(Drafter):
    """A pending token does not hold it up: it matches the known tokens, and takes that one to be as it was before."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._sizes = shortest, longest
        self._indices: dict[Request, NgramIndex] = {}

    def offer(self, request: Request, most: int) -> Offer | None:
        if request not in self._indices:
            self._indices[request] = NgramIndex(request.token_ids, *self._sizes)
        _, matching = self._indices[request].match()
        if matching == 0:
            return None
        # The odds double as the match does, from 1 to 2 for one token to 8 to 1 for sixteen.
        return Offer(most, 2 ** min(matching, SURE_MATCH).bit_length() / 4, _num_unseen(request))

    def draft(self, orders: Mapping[Request, tuple[Chunk, int]]) -> tuple[dict[Request, Ints], list[Plan]]:
        return {request: self._continuation(request, length) for request, (_, length) in orders.items()}, []

    def forget(self, request: Request) -> None:
        self._indices.pop(request, None)

    def _continuation(self, request: Request, length: int) -> Ints:
        distance, _ = self._indices[request].match()
        start, skipped = len(request.token_ids) - distance, _num_unseen(request)
        source = request.token_ids[start : start + skipped + length]
        # A source that runs into the end of the sequence is one turn of a loop.
        return array("i", islice(cycle(source), skipped, skipped + length))


def _num_unseen(request: Request) -> int:
    """1 if the token that the drafts are to follow is pending."""
    return request.num_computed - len(request.token_ids)
