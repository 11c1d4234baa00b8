"""Starts a replica's ranks, and stands in for their runners."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill import link
from tokenmill.config.engine import EngineConfig
from tokenmill.config.environment import seconds_setting
from tokenmill.config.parallel import uses_ray
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.adapters import RankAdapters
from tokenmill.core.ranks.crew import Crew, Mailbox
from tokenmill.core.ranks.keeper import RankKeeper
from tokenmill.core.ranks.placement import Placement, place_here
from tokenmill.core.ranks.plans import Flattener
from tokenmill.core.started import Started
from tokenmill.errors import DeviceError
from tokenmill.plan import Masks, Plan, StepResult

# Without a pulse. Loading torch's libraries from a slow disk holds the interpreter, and so the pulse, for a long time.
SILENCE_AT_START_SECONDS, SILENCE_SECONDS = 120.0, 30.0


class RankRunner:
    def __init__(self, crew: Crew, stall_seconds: float, answering_rank: int, vocab_size: int) -> None:
        self.mask_words = -(-vocab_size // 32)
        self._crew, self._stall_seconds, self._answering_rank = crew, stall_seconds, answering_rank
        self._flattener: Flattener | None = None

    def launch(self, plan: Plan) -> "_Step":
        return _Step(self, self._send(messages.Run, plan))

    def begin(self, plan: Plan) -> "_Begun":
        mailbox = self._send(messages.Begin, plan)
        return _Begun(self, mailbox if plan.draft_steps else None)

    def finish(self, draws: list[int], masks: Masks) -> "_Step":
        def orders(number: int) -> list[messages.Order]:
            each: list[messages.Order] = [messages.Finish(number, [], memoryview(b""))] * self._crew.size
            each[self._answering_rank] = messages.Finish(number, draws, masks.reshape(-1).view(np.uint8).data)
            return each

        return _Step(self, self._crew.ask(orders))

    def answer(self, mailbox: Mailbox) -> Any:
        remedy = "if a step can take that long, raise TOKENMILL_ENGINE_ITERATION_TIMEOUT_S"
        return self._crew.answers(mailbox, 1, "A step", self._stall_seconds, remedy)[0]

    def _send(self, kind: type[messages.Run | messages.Begin], plan: Plan) -> Mailbox:
        # After an interrupt in here the ranks may or may not have got the plan's jobs. A new flattener sends all again.
        flattener, self._flattener = self._flattener or Flattener(), None
        mailbox = self._crew.ask(lambda number: kind(number, flattener.flatten(plan)))
        self._flattener = flattener
        return mailbox


class _Step(NamedTuple):
    runner: RankRunner
    mailbox: Mailbox

    def wait(self) -> StepResult:
        ran: messages.Ran = self.runner.answer(self.mailbox)
        return ran.result


class _Begun:
    def __init__(self, runner: RankRunner, drafts: "Mailbox | None") -> None:
        self._runner, self._drafts = runner, drafts
        self.masks_for([])

    def draft_ids(self) -> list[int]:
        return [] if self._drafts is None else list(self._runner.answer(self._drafts).draft_ids)

    def masks_for(self, draws: Sequence[int]) -> Masks:
        self._draws, self._masks = list(draws), np.empty((len(draws), self._runner.mask_words), np.uint32)
        return self._masks

    def finish(self) -> _Step:
        return self._runner.finish(self._draws, self._masks)


def start_ranks(config: EngineConfig) -> Started:
    stall_seconds = seconds_setting("ENGINE_ITERATION_TIMEOUT_S")
    placement = _place(config)
    crew = Crew(placement, SILENCE_AT_START_SECONDS, config.args.distributed_timeout_seconds)
    try:
        loaded = _load(crew, placement, config)
    except BaseException:
        crew.close()
        raise
    crew.silence_seconds = stall_seconds or SILENCE_SECONDS
    ready = loaded.ready
    adapters = RankAdapters(crew).supply(loaded.own_adapter) if ready.limits.num_adapter_slots else None
    first_of_last_stage = crew.size - config.args.tensor_parallel_size
    step_seconds = stall_seconds or link.STALL_SECONDS[ready.device]
    runner = RankRunner(crew, step_seconds, first_of_last_stage, config.model.vocab_size)
    keeper = RankKeeper(crew)
    return Started(runner, ready.limits, ready.device, ready.dtype, crew.close, adapters, None, crew.check, keeper)


def _place(config: EngineConfig) -> Placement:
    if not uses_ray(config.args):
        return place_here(config)
    from tokenmill.core.ranks.on_ray import place_on_ray

    return place_on_ray(config) or place_here(config)


def _load(crew: Crew, placement: Placement, config: EngineConfig) -> messages.Loaded:
    def assign(number: int) -> list[messages.Order]:
        settings, ranks = link.Start.of(config), enumerate(placement.ranks)
        return [messages.Assign(number, settings, at, rank.seat, placement.host) for at, rank in ranks]

    port = max(each.port or 0 for each in crew.ask_all("Starting the ranks", assign))
    crew.ask_all("Connecting the ranks", lambda number: messages.Meet(number, port))
    all_loaded: list[messages.Loaded] = crew.ask_all("Loading the model", messages.Load)
    if any(each != all_loaded[0] for each in all_loaded):
        raise DeviceError(
            "The ranks chose different settings, since their devices or files differ; give them the same files, "
            "and set device, dtype, max_num_seqs and max_num_batched_tokens."
        )
    return all_loaded[0]
