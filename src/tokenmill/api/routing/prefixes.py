"""The front's guess at what a replica's prefix cache holds. A wrong guess costs time, and changes no reply."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.plan import Job

_MARKS_PER_LENGTH = 16  # the gap after a mark is up to this share of the tokens before it
_MOST_MARKS = 2**16  # for one replica, which is about 10 MB


class Mark(NamedTuple):
    """Stands for a prefix of whole blocks. Marks lie ever further apart, so a prompt of 128K tokens has about 130."""

    key: int  # a hash of all its tokens, the adapter and the salt
    length: int
    gap: int  # the tokens since the mark before


def marks_of(job: Job, block_size: int) -> list[Mark]:
    root = Mark(hash((job.adapter, job.cache_salt)), 0, 0)
    return extended([root], telling_tokens(job), block_size)


def telling_tokens(job: Job) -> list[int]:
    """The prompt's. All images have the same token, so each one's first is replaced by a hash of its content."""
    token_ids = job.prompt_token_ids.copy() if job.images else job.prompt_token_ids
    for start, image in job.images:
        token_ids[start] = hash(image.digest)
    return token_ids


def extended(marks: list[Mark], token_ids: list[int], block_size: int) -> list[Mark]:
    """The marks of `token_ids`, given those of a prefix of them."""
    marks = list(marks)
    key, length, _ = marks[-1]
    while length + (gap := max(length // _MARKS_PER_LENGTH // block_size, 1) * block_size) <= len(token_ids):
        key, length = hash((key, tuple(token_ids[length : length + gap]))), length + gap
        marks.append(Mark(key, length, gap))
    return marks


class RecentPrefixes:
    """The most recently used, up to as many tokens as the cache has room for."""

    def __init__(self, capacity_tokens: int) -> None:
        self._capacity_tokens = capacity_tokens
        self._gaps: OrderedDict[int, int] = OrderedDict()  # by key, least recently used first
        self._num_tokens = 0

    def __len__(self) -> int:
        return len(self._gaps)

    def longest(self, marks: Sequence[Mark]) -> Mark:
        """The first mark, which has no tokens, if none is known."""
        return next((mark for mark in reversed(marks) if mark.key in self._gaps), marks[0])

    def add(self, marks: Sequence[Mark]) -> None:
        gaps = self._gaps
        for key, _, gap in reversed(marks[1:]):  # so that a sequence is forgotten from its end
            self._num_tokens += gap - gaps.pop(key, 0)
            gaps[key] = gap
        while self._num_tokens > self._capacity_tokens or len(gaps) > _MOST_MARKS:
            self._num_tokens -= gaps.popitem(last=False)[1]

    def clear(self) -> None:
        self._gaps.clear()
        self._num_tokens = 0
