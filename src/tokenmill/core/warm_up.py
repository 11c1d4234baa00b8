"""Takes a server's engine past each size at which a GPU changes kernels, so that no client waits for a compiler."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tokenmill.core.adapters.store import BLANK
from tokenmill.core.engine import Engine
from tokenmill.core.started import Launcher
from tokenmill.plan import Constraint, Job, Limits, Sampling, StepCosts
from tokenmill.scheduler.scheduler import Scheduler
from tokenmill.scheduler.speculation.scheduler import SpeculativeScheduler

if TYPE_CHECKING:
    from tokenmill.runner.runner import Runner

BATCH_SIZES = (256, 192, 128, 96, 64, 32, 16, 8, 4, 2, 1)
LONG_PROMPT, NUM_SHARING = 4400, 12  # enough for a long prefill, and then for reading a prefix once


def warm_up(engine: Engine, *, with_adapters: bool, with_masks: bool) -> None:
    if with_masks:
        engine.add(Job(-1, [0], 1, Sampling(constraint=Constraint(None))))
    for adapter in (None, BLANK) if with_adapters else (None,):
        for jobs in _batches(engine.max_model_len, adapter):
            for job in jobs:
                engine.add(job)
            while engine.has_work:
                engine.step()
    engine.reset(keep_counts=False)
    if engine.draft is not None:
        warm_up_draft(engine.draft)
    _warm_up_head(engine.runner, engine.scheduler.limits)


def warm_up_draft(draft: "Runner") -> None:
    """On its own, since the engine's jobs may have had no drafts."""
    for jobs in _batches(draft.limits.max_model_len, None):
        _run(jobs, Scheduler(draft.limits), draft)


def _warm_up_head(runner: Launcher, limits: Limits) -> None:
    """A multi-token head drafts only within the model's plans, and the engine's scheduler asks it only when that pays.

    So each batch gets a scheduler to which drafts cost nothing, and new jobs, whose drafts have yet to be rejected.
    """
    if (speculation := limits.speculation) is None or not speculation.by_head:
        return
    free = StepCosts(cheap_tokens=limits.max_num_batched_tokens, cheap_token=0.0, dear_token=0.0)
    limits = replace(limits, speculation=replace(speculation, costs=free))
    most = max(limits.max_model_len - 1, 1)
    reply = min(speculation.max_length + 2, most)  # a draw to draft from, the drafts, and the draw after them
    sizes = {min(size, limits.for_head().max_num_seqs) for size in BATCH_SIZES}
    long_prompt = [0] * max(min(LONG_PROMPT, most - reply), 1)
    for count, prompt in [*((size, [0]) for size in sorted(sizes)), (NUM_SHARING, long_prompt)]:
        _run([Job(job_id, prompt, reply) for job_id in range(count)], SpeculativeScheduler(limits), runner)


def _run(jobs: list[Job], scheduler: Scheduler, runner: Launcher) -> None:
    for job in jobs:
        scheduler.add(job)
    while plan := scheduler.plan():
        scheduler.record(plan, runner.launch(plan).wait())


def _batches(max_model_len: int, adapter: bytes | None) -> list[list[Job]]:
    most = max(max_model_len - 1, 1)
    lengths = [min(1 + sum(size > job_id for size in BATCH_SIZES), most) for job_id in range(BATCH_SIZES[0])]
    prompt = [0] * max(min(LONG_PROMPT, most - 1), 1)
    return [
        [Job(job_id, [0], length, adapter=adapter) for job_id, length in enumerate(lengths)],
        [Job(job_id, prompt, min(2, most), Sampling(logprobs=1), adapter=adapter) for job_id in range(NUM_SHARING)],
    ]
