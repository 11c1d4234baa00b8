"""Runs each beam of a search as a request, and forks a request wherever two beams go on from one."""

import heapq
from bisect import insort
from dataclasses import dataclass, field, replace
from itertools import count

from tokenmill.plan import Copies, Job, Limits, Plan, StepResult, Update
from tokenmill.scheduler.beams.beam import Beam
from tokenmill.scheduler.beams.search import Search
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.scheduler import Scheduler


@dataclass(eq=False)
class _Party:
    """A search and its requests."""

    job: Job  # the first of those that get its results
    search: Search
    beams: list[Beam]
    spare_jobs: list[Job]  # for forks. They are used again, since each new one is sent to the ranks, prompt and all.
    heard: dict[int, Update] = field(default_factory=dict)  # by job id, from the beams that have made this step

    @property
    def job_ids(self) -> tuple[int, ...]:
        assert self.job.beams is not None
        return self.job.beams.job_ids


class BeamScheduler(Scheduler):
    """A fork shares its parent's full blocks, and gets a copy of one that is partly filled, and of any recurrent
    state. So every beam's step is one decoded token, with the prefix cache or without.

    A beam that loses its blocks, or finds none, waits and is computed again like any request. The others of its search
    keep theirs meanwhile, unless nothing at all could then run, or their adapter's slot is claimed.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._parties: dict[int, _Party] = {}  # by the id of its job
        self._party_of: dict[int, _Party] = {}  # by the job id of each beam
        self._due: dict[_Party, None] = {}  # those that have chosen their next beams
        self._beam_job_ids = count(-2, -1)  # no front's are negative, and a warm-up's is -1
        self._copies = Copies([], [])  # for the next plan
        self._num_in_flight = 0  # plans

    def add(self, job: Job) -> None:
        if job.beams is None:
            super().add(job)
        elif job.id == job.beams.job_ids[0]:
            self._begin(job, job.beams.width)

    def abort(self, job_id: int) -> None:
        if job_id in self._parties:
            self._disband(self._parties[job_id])
        else:
            super().abort(job_id)

    def fail_adapter(self, adapter: bytes, cause: str) -> list[Update]:
        failed = [party for party in self._parties.values() if party.job.adapter == adapter]
        return [each for party in failed for each in self._fail(party, cause)] + super().fail_adapter(adapter, cause)

    def plan(self) -> Plan | None:
        while self._due:
            self._branch(self._due.popitem()[0])
        for party in self._parties.values():
            self._yield_to_claim(party)
        # With no plan in flight, whatever still holds blocks is a beam that waits for one that has found no room.
        while (plan := super().plan()) is None and self._parties and self._running and not self._num_in_flight:
            self._preempt(self._running[-1])
        if plan is None:
            return None
        self._num_in_flight += 1
        if any(self._copies):
            plan, self._copies = replace(plan, copies=self._copies), Copies([], [])
        return plan

    def record(self, plan: Plan, result: StepResult) -> list[Update]:
        self._num_in_flight -= 1
        updates = super().record(plan, result)
        if not self._parties:
            return updates
        of_beams = [update for update in updates if update.job_id in self._party_of]
        others = [update for update in updates if update.job_id not in self._party_of]
        return others + [ending for update in of_beams for ending in self._hear(update)]

    def _begin(self, job: Job, width: int) -> None:
        search = Search(job)
        num_likeliest = max(search.num_offered, job.sampling.logprobs or 0)
        sampling = replace(job.sampling, logprobs=num_likeliest, logprobs_mode="raw_logprobs")
        # A multi-token head reads the draws, which beams do not follow, so nobody else may find their blocks.
        salt = b"\xfd" + job.cache_salt if self.limits.lookahead else job.cache_salt  # no text begins with \xfd
        jobs = [
            replace(job, id=next(self._beam_job_ids), sampling=sampling, cache_salt=salt, beams=None)
            for _ in range(width)
        ]
        first = Beam(jobs[0], self._num_arrivals, self.limits.switch_length)
        first.num_unborn = width - 1
        party = self._parties[job.id] = _Party(job, search, [first], jobs[1:])
        self._party_of |= {each.id: party for each in jobs}
        self._enqueue(first)

    def _hear(self, update: Update) -> list[Update]:
        """Returns the search's results, if this ends it."""
        if (party := self._party_of.get(update.job_id)) is None:  # another of its beams has just failed
            return []
        if update.finish_reason is not None:
            return self._fail(party, None)
        party.heard[update.job_id] = update
        if len(party.heard) < len(party.beams):
            return []
        party.search.advance([(party.heard.pop(beam.job.id).scores or [])[0] for beam in party.beams])
        if not party.search.is_over:
            self._due[party] = None
            return []
        self._disband(party)
        endings = []
        for job_id, result in zip(party.job_ids, party.search.results, strict=True):
            token_ids, scores = result.tokens(party.job.sampling.logprobs or 0)
            ending = update._replace(
                job_id=job_id, token_ids=token_ids, finish_reason=result.finish_reason, scores=scores
            )
            endings.append(ending if job_id == party.job.id else ending._replace(prompt_scores=None))
        return endings

    def _branch(self, party: _Party) -> None:
        """Makes its requests the beams that it has chosen. The first to extend a beam takes that one's request."""
        paths, parents = party.search.beams, party.beams
        untaken = {path.beam for path in paths}
        for index, parent in enumerate(parents):
            if index not in untaken:
                self._finish(parent)
                party.spare_jobs.append(parent.job)
        party.beams = []
        for path in paths:
            parent = parents[path.beam]
            party.beams.append(parent if path.beam in untaken else self._fork(parent, party.spare_jobs.pop()))
            untaken.discard(path.beam)
        for beam, path in zip(party.beams, paths, strict=True):
            beam.resume(path.token_id)
            if not beam.blocks:
                heapq.heappush(self._waiting, beam)

    def _fork(self, parent: Beam, job: Job) -> Beam:
        """It finds room as a growing request does, but only at the cost of those that rank after it."""
        self._enrol(twin := parent.twin(job))
        if not parent.blocks or len(self._running) >= self.limits.max_num_seqs:
            return twin
        while not self._tables.fork(parent, twin, self._copies):
            if not parent < self._running[-1]:
                return twin
            self._preempt(self._running[-1])
        twin.num_computed, twin.num_published = parent.num_computed, parent.num_published
        insort(self._running, twin)
        self._adapter_slots.hold(twin)
        return twin

    def _yield_to_claim(self, party: _Party) -> None:
        """The claim would wait for the slot, its holders for a beam that is kept out, and that beam for the claim."""
        if self._adapter_slots.keeps_out(party.beams[0]) and not all(beam.blocks for beam in party.beams):
            for beam in [beam for beam in party.beams if beam.blocks]:
                self._preempt(beam)

    def _has_seat(self, request: Request, num_promised: int) -> bool:
        """A search is admitted with seats for all its beams, or alone if there are not so many."""
        if self._parties and self._running:
            num_promised += sum([each.num_unborn for each in (request, *self._running) if isinstance(each, Beam)])
        return super()._has_seat(request, num_promised)

    def _send_back(self, request: Request) -> None:
        if isinstance(request, Beam) and request.num_pending:  # in the queue, it would hold up those that it waits for
            self._running.remove(request)
            self._release(request)
        else:
            super()._send_back(request)

    def _fail(self, party: _Party, cause: str | None) -> list[Update]:
        self._disband(party, poisoned=True)
        return [Update(job_id, [], "error", error=cause) for job_id in party.job_ids]

    def _disband(self, party: _Party, *, poisoned: bool = False) -> None:
        for beam in party.beams:
            if beam.job.id in self._requests:
                self._finish(beam, poisoned=poisoned)
        for job in party.spare_jobs + [beam.job for beam in party.beams]:
            del self._party_of[job.id]
        del self._parties[party.job.id]
        self._due.pop(party, None)
