"""Which adapter each slot holds, and who must wait for one."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.plan import Chunk
from tokenmill.scheduler.request import Request


class _Claim(NamedTuple):
    """The first request in line that lacks a slot waits for this adapter's, unless another is free sooner."""

    request: Request
    adapter: bytes
    num_arrivals: int  # when the claim was made

    def lets_by(self, request: Request) -> bool:
        return request.rank < (self.request.job.priority, self.num_arrivals)


class AdapterSlots:
    """A running request holds its adapter's slot, so no step has more adapters than slots.

    A request that finds them all held is *set aside*, and those behind it go ahead: strict order would run requests
    that alternate between two adapters one at a time. So that it does not starve, it claims one slot, which later
    arrivals may not join. Its wait is then bounded by the work that had come when it made the claim.

    Those aside queue by adapter. Where the first of a queue cannot run, none behind it can, so they are recalled one
    by one: a turn costs no time for the many that go on waiting.

    A slot may change hands while a plan that uses it is in flight, since the device fills it after that plan.
    """

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slot_of: OrderedDict[bytes, int] = OrderedDict()  # least recently released first
        self._holders: Counter[bytes] = Counter()
        self._aside: dict[bytes, list[Request]] = {}  # heaps, none empty
        self._claim: _Claim | None = None
        self._is_recall_due = False  # a claim has ended

    def sets_aside(self, request: Request, num_arrivals: int) -> bool:
        """Whether the request cannot run now. If so it is kept here until it is recalled."""
        adapter, claim = request.job.adapter, self._claim
        if adapter is None:
            return False
        if adapter in self._holders:
            if not self.keeps_out(request):
                return False
        elif len(self._holders) < self._num_slots:
            return False
        elif claim is None or request < claim.request:
            self._claim = _Claim(request, min(self._holders, key=self._holders.__getitem__), num_arrivals)
        heapq.heappush(self._aside.setdefault(adapter, []), request)
        return True

    def keeps_out(self, request: Request) -> bool:
        """Whether its adapter's slot is claimed for another, which goes before it."""
        claim = self._claim
        return claim is not None and request.job.adapter == claim.adapter and not claim.lets_by(request)

    def recall(self) -> Sequence[Request]:
        """The first of each queue, once it is worth asking for them again."""
        if not self._is_recall_due:
            return ()
        self._is_recall_due = False
        return [self._recall_first(adapter) for adapter in list(self._aside)]

    def recall_behind(self, request: Request) -> Request | None:
        """The next with its adapter. Ask whenever one leaves the line in any way but by being set aside."""
        adapter = request.job.adapter
        return self._recall_first(adapter) if adapter is not None and adapter in self._aside else None

    def recall_all(self) -> list[Request]:
        queues, self._aside = self._aside.values(), {}
        return [request for queue in queues for request in queue]

    def hold(self, request: Request) -> None:
        """For a request that was not set aside."""
        if (adapter := request.job.adapter) is None:
            return
        if adapter not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self._num_slots:
                slot = self._slot_of.pop(next(each for each in self._slot_of if each not in self._holders))
            self._slot_of[adapter] = slot
        self._holders[adapter] += 1

    def release(self, request: Request) -> None:
        if (adapter := request.job.adapter) is None:
            return
        self._holders[adapter] -= 1
        if self._holders[adapter] == 0:
            del self._holders[adapter]
            self._slot_of.move_to_end(adapter)
            self._end_claim()

    def withdraw(self, request: Request) -> None:
        """For a request that ends while it waits."""
        if self._claim is not None and self._claim.request is request:
            self._end_claim()

    def used_by(self, chunks: Sequence[Chunk]) -> dict[bytes, int]:
        if not self._holders:
            return {}
        return {adapter: self._slot_of[adapter] for chunk in chunks if (adapter := chunk.job.adapter) is not None}

    def _end_claim(self) -> None:
        self._is_recall_due |= self._claim is not None
        self._claim = None

    def _recall_first(self, adapter: bytes) -> Request:
        first = heapq.heappop(self._aside[adapter])
        if not self._aside[adapter]:
            del self._aside[adapter]
        return first
