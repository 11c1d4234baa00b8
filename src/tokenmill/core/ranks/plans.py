"""A plan as flat integers. A job crosses once, before its first chunk, and its chunks then name it by its id."""

from array import array
from typing import NamedTuple

import msgspec

from tokenmill import link
from tokenmill.plan import Chunk, Copies, Job, Plan, StateUse

PLANS_REMEMBERED = 64  # a job that is in none of this many plans is forgotten, and crosses again if it comes back


class _FlatChunk(NamedTuple):
    job_id: int
    start: int
    token_ids: bytes
    blocks: bytes
    decoding: bool
    samples: bool
    history: bytes | None
    scored_start: int
    scored_stop: int
    num_drafts: int
    is_long: bool
    states: StateUse | None


class _Step(msgspec.Struct, array_like=True):
    chunks: list[_FlatChunk]
    num_tokens: int
    adapter_slots: list[tuple[bytes, int]]
    num_drafts: int
    next_ids: bytes | None
    copies: Copies | None


class FlatPlan(msgspec.Struct, array_like=True):
    kept_jobs: list[int] | None  # all others are to be forgotten
    new_jobs: link.Add | None
    steps: list[_Step]  # a draft model's, then the plan's own


class Flattener:
    """Every plan that it flattens must reach the one Expander of each rank, in order."""

    def __init__(self) -> None:
        self._known: dict[int, Job] = {}
        self._recent: dict[int, Job] = {}
        self._num_plans = 0

    def flatten(self, plan: Plan) -> FlatPlan:
        kept = None
        if self._num_plans % PLANS_REMEMBERED == 0:
            self._known, self._recent = self._recent, {}
            kept = list(self._known)
        self._num_plans += 1
        steps, known = [*plan.draft_steps, plan], self._known
        jobs = {chunk.job.id: chunk.job for step in steps for chunk in step.chunks}
        new = [job for job_id, job in jobs.items() if known.get(job_id) is not job]
        self._known |= jobs
        self._recent |= jobs
        return FlatPlan(kept, link.Add.of(new) if new else None, [_flat_step(step) for step in steps])


def _flat_step(plan: Plan) -> _Step:
    chunks = [
        _FlatChunk(
            *(job.id, start, token_ids.tobytes(), blocks.tobytes(), decoding, samples),
            *(None if history is None else history.tobytes(), scored.start, scored.stop, drafts, long, states),
        )
        for job, start, token_ids, blocks, decoding, samples, history, scored, drafts, long, states in plan.chunks
    ]
    next_ids = None if plan.next_ids is None else plan.next_ids.tobytes()
    return _Step(chunks, plan.num_tokens, list(plan.adapter_slots.items()), plan.num_drafts, next_ids, plan.copies)


class Expander:
    def __init__(self) -> None:
        self._jobs: dict[int, Job] = {}

    def expand(self, flat: FlatPlan) -> Plan:
        if flat.kept_jobs is not None:
            self._jobs = {job_id: self._jobs[job_id] for job_id in flat.kept_jobs}
        if flat.new_jobs is not None:
            self._jobs |= {job.id: job for job in flat.new_jobs.jobs()}
        return self._plan(flat.steps[-1], [self._plan(step, []) for step in flat.steps[:-1]])

    def _plan(self, step: _Step, draft_steps: list[Plan]) -> Plan:
        chunks = [
            Chunk(
                *(self._jobs[job_id], start, array("i", ids), array("i", blocks), decoding, samples),
                *(None if history is None else array("i", history), range(first, stop), drafts, long, states),
            )
            for job_id, start, ids, blocks, decoding, samples, history, first, stop, drafts, long, states in step.chunks
        ]
        next_ids = None if step.next_ids is None else array("i", step.next_ids)
        return Plan(
            chunks, step.num_tokens, dict(step.adapter_slots), step.num_drafts, draft_steps, next_ids, step.copies
        )
