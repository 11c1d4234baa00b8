"""Chooses a replica for each request, by load and by cached prefix.

Work is counted in prompt tokens. A replica's *load* is the work of its unfinished jobs. A request goes where the sum of
that load and a price for the prefix that the replica lacks is lowest.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count

from tokenmill.api.routing.prefixes import Mark, RecentPrefixes, extended, marks_of, telling_tokens
from tokenmill.plan import Job, Limits

_WORK_OF_OUTPUT_TOKEN = 2
_LIKELY_OUTPUT_TOKENS = 256  # max_tokens is often the rest of the context, which says nothing
_PRICE_OF_MISSED_TOKEN = 8  # above 1, since work that is done twice is lost to all, and delays a first token
_REQUESTS_IN_A_CROWD = 2  # unfinished, that came for the same prefix


@dataclass(slots=True)
class _Account:
    prefixes: RecentPrefixes
    prompt_work: int = 0  # of jobs that have no token yet
    output_work: int = 0
    last_turn: int = -1

    @property
    def load(self) -> int:
        return self.prompt_work + self.output_work


@dataclass(slots=True)
class _Placed:
    job: Job
    replica: int
    marks: list[Mark]
    prompt_work: int = 0  # this and the next are with a request's first job only
    came_for: int | None = None  # the key of the longest prefix that any replica had


class Router:
    """Call `finished` for every job that was placed, unless its replica is removed."""

    def __init__(self, limits: Sequence[Limits]) -> None:
        self._accounts = {
            replica: _Account(RecentPrefixes(each.num_blocks * each.block_size)) for replica, each in enumerate(limits)
        }
        self._block_size = max(each.block_size for each in limits)
        self._has_caches = all(each.prefix_caching for each in limits)
        self._placed: dict[int, _Placed] = {}  # by job id
        self._crowds: Counter[int] = Counter()  # by key
        self._turns = count()

    def place(self, jobs: Sequence[Job], *, pinned: int | None = None, among: Collection[int] | None = None) -> int:
        """Takes the choices of one request. A replica outside `among` is chosen only for a prefix that those lack."""
        first = jobs[0]
        marks = marks_of(first, self._block_size) if self._has_caches else [Mark(0, 0, 0)]
        found = {replica: account.prefixes.longest(marks) for replica, account in self._accounts.items()}
        best = max(found.values(), key=lambda mark: mark.length)
        replica = self._choose(found, best, found if among is None else among) if pinned is None else pinned

        account = self._accounts[replica]
        account.prefixes.add(marks)
        account.last_turn = next(self._turns)
        for job in jobs:
            self._placed[job.id] = _Placed(job, replica, marks)
            account.output_work += _output_work(job)
        placed = self._placed[first.id]
        if first.beams is None:  # a search has no first token to say that its prompt is done
            placed.prompt_work = len(first.prompt_token_ids) - found[replica].length
            account.prompt_work += placed.prompt_work
        if best.length:
            placed.came_for = best.key
            self._crowds[best.key] += 1
        return replica

    def started(self, job_id: int) -> None:
        """At its first token."""
        placed = self._placed[job_id]
        self._accounts[placed.replica].prompt_work -= placed.prompt_work
        placed.prompt_work = 0

    def finished(self, job_id: int, output_token_ids: list[int]) -> None:
        """The output is cached too, and a conversation's next turn holds it."""
        placed = self._release(job_id)
        if self._has_caches and output_token_ids:
            marks = extended(placed.marks, telling_tokens(placed.job) + output_token_ids, self._block_size)
            self._accounts[placed.replica].prefixes.add(marks)

    def prompt_work(self, replica: int) -> int:
        """The prompt tokens that it probably has yet to compute."""
        return self._accounts[replica].prompt_work

    def forget_prefixes(self, replica: int) -> None:
        self._accounts[replica].prefixes.clear()

    def remove(self, replica: int) -> None:
        for job_id in [job_id for job_id, placed in self._placed.items() if placed.replica == replica]:
            self._release(job_id)
        del self._accounts[replica]

    def _choose(self, found: dict[int, Mark], best: Mark, among: Collection[int]) -> int:
        # A crowd's prefix is worth a copy: however long it is, it spreads to a replica that is half as busy.
        has_crowd = self._crowds[best.key] >= _REQUESTS_IN_A_CROWD

        def cost(replica: int) -> tuple[int, int]:
            account = self._accounts[replica]
            price = _PRICE_OF_MISSED_TOKEN * (best.length - found[replica].length)
            return account.load + (min(price, account.load) if has_crowd else price), account.last_turn

        longest_among = max(found[replica].length for replica in among)
        return min((each for each, mark in found.items() if each in among or mark.length > longest_among), key=cost)

    def _release(self, job_id: int) -> _Placed:
        self.started(job_id)
        placed = self._placed.pop(job_id)
        self._accounts[placed.replica].output_work -= _output_work(placed.job)
        if placed.came_for is not None:
            self._crowds[placed.came_for] -= 1
            if not self._crowds[placed.came_for]:
                del self._crowds[placed.came_for]
        return placed


def _output_work(job: Job) -> int:
    return _WORK_OF_OUTPUT_TOKEN * min(job.max_tokens, _LIKELY_OUTPUT_TOKENS)
