"""What a rank does: it meets the others, loads its part of the model, and then runs every plan that comes."""

import gc
import socket
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import TypeVar, cast

import numpy as np

from tokenmill import link, parallel
from tokenmill.config.engine import EngineConfig
from tokenmill.config.options import is_deterministic
from tokenmill.core import startup
from tokenmill.core.adapters.background import refusal_of
from tokenmill.core.adapters.store import AdapterSupply, AllFactors
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.line import Line
from tokenmill.core.ranks.plans import Expander
from tokenmill.core.seating import take_seat
from tokenmill.core.started import Started
from tokenmill.core.warm_up import warm_up_draft
from tokenmill.runner.runner import BegunStep, StepInFlight

# Between looks at the card. A rank that slept on its card instead would launch the next plan late.
POLL_SECONDS = 50e-6
# The scheduler ends every wait, and can name the culprit. This is only for one that it somehow missed.
COLLECTIVE_TIMEOUT = timedelta(days=1)

_Order = TypeVar("_Order", bound=link.Message)


def work(line: Line) -> None:
    assigned = _expect(line, messages.Assign)
    config = assigned.settings.config()
    site = _meet(line, assigned, config)
    number = _expect(line, messages.Load).number
    for each in filter(None, (config, config.draft)):
        each.args.use_tqdm_on_load &= assigned.rank == 0
    started = startup.start_runner(config, site)
    if started.draft is not None and started.device == "cuda":
        warm_up_draft(started.draft)
    gc.freeze()
    own = started.adapters and started.adapters.own
    line.send(messages.Loaded(number, link.Ready(started.limits, started.device, started.dtype), own and own[0]))
    _serve(line, started, answers=site.peers.stages.is_last and site.peers.shards.is_first)


def _expect(line: Line, kind: type[_Order]) -> _Order:
    order = line.receive()
    assert isinstance(order, kind)
    return order


def _meet(line: Line, assigned: messages.Assign, config: EngineConfig) -> startup.Site:
    args, host = config.args, assigned.host
    device = take_seat(args, assigned.seat)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family) if assigned.rank == 0 else None
    line.send(messages.Port(assigned.number, None if listener is None else listener.getsockname()[1]))
    meet = _expect(line, messages.Meet)
    peers = parallel.join(
        *((host, meet.port), listener, assigned.rank, args.tensor_parallel_size, args.pipeline_parallel_size, device),
        sums_in_order=is_deterministic(args),
        timeout=COLLECTIVE_TIMEOUT,
    )
    line.send(messages.Met(meet.number))
    return startup.Site(device, assigned.seat, peers)


def _serve(line: Line, started: Started, *, answers: bool) -> None:
    plans, adapters = Expander(), _HeldAdapters(line, started.adapters) if started.adapters else None
    owed: deque[tuple[int, StepInFlight]] = deque()
    while True:
        while owed and owed[0][1].drawn.is_done:
            number, done = owed.popleft()
            line.send(messages.Ran(number, done.wait()))
        order = line.receive(POLL_SECONDS if owed else None)
        if isinstance(order, messages.Run | messages.Begin):
            begun = cast(BegunStep, started.runner.begin(plans.expand(order.plan)))
        if isinstance(order, messages.Finish):
            begun.masks_for(order.draws).ravel()[:] = np.frombuffer(order.masks, np.uint32)
        if isinstance(order, messages.Run | messages.Finish):
            step = begun.finish()
            if answers:
                owed.append((order.number, step))
        elif isinstance(order, messages.Begin):
            if answers and begun.drafts is not None:
                line.send(messages.Drafted(order.number, list(begun.draft_ids())))
        elif isinstance(order, messages.Keep):
            assert started.keeper is not None
            line.send(messages.Kept(order.number, started.keeper.obey(order.order)))
        elif order is not None:
            assert adapters is not None
            adapters.obey(order)


class _HeldAdapters:
    def __init__(self, line: Line, supply: AdapterSupply) -> None:
        self._line, self._supply = line, supply
        self._factors: dict[int, AllFactors] = {messages.OWN_ADAPTER: supply.own[1]} if supply.own else {}
        self._thread = ThreadPoolExecutor(1, "adapters")  # steps go on while it reads

    def obey(self, order: messages.Order) -> None:
        if isinstance(order, messages.ReadAdapter):
            self._thread.submit(self._read, order)
        elif isinstance(order, messages.FillSlot):
            self._supply.fill(order.slot, None if order.adapter is None else self._factors[order.adapter])
        elif isinstance(order, messages.DropAdapter):
            self._factors.pop(order.adapter, None)

    def _read(self, order: messages.ReadAdapter) -> None:
        assert self._supply.reader is not None
        try:
            accepted, self._factors[order.number] = self._supply.reader.read(order.files)
            outcome = link.AdapterLoaded(accepted.digest)
        except Exception as error:
            outcome = refusal_of(order.files, error)
        self._line.send(messages.AdapterRead(order.number, outcome))
