"""The engine as a process of its own, which a front starts: python -m tokenmill.core.process SOCKET_DESCRIPTOR

A busy Python thread can withhold the interpreter for 5 ms, a whole step. So HTTP and text live in another process.
"""

import gc
import select
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from tokenmill import link, processes
from tokenmill.core.adapters.background import BackgroundLoads
from tokenmill.core.engine import Engine
from tokenmill.core.importing import import_torch
from tokenmill.core.warm_up import warm_up
from tokenmill.core.warm_up_pooling import warm_up_pooling
from tokenmill.errors import EngineDeadError, TokenmillError
from tokenmill.plan import Update
from tokenmill.text.grammar.vocabulary import build_in_background
from tokenmill.text.tokenizer import Tokenizer

IDLE_CHECK_SECONDS = 0.5  # how soon an engine with no work notices the death of a rank


class Front:
    """The engine's end of the link."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._inbox: link.Inbox[link.Command] = link.Inbox(link.Command)

    def send(self, news: link.News) -> None:
        self._socket.sendall(link.frame(news))

    def speaks_within(self, seconds: float) -> bool:
        return bool(select.select([self._socket], [], [], seconds)[0])

    def commands(self, *, wait: bool) -> Iterator[link.Command]:
        """All that have come. With `wait`, it sleeps until there is one."""
        with suppress(BlockingIOError):
            while True:
                for command in self._inbox:
                    wait = False
                    yield command
                if not (data := self._socket.recv(link.READ_BYTES, 0 if wait else socket.MSG_DONTWAIT)):
                    raise ConnectionResetError
                self._inbox.feed(data)


def serve(engine: Engine, front: Front) -> None:
    loads = BackgroundLoads(engine)
    while True:
        while not (engine.has_work or loads.has_work or front.speaks_within(IDLE_CHECK_SECONDS)):
            engine.check()
        for command in front.commands(wait=False):
            if isinstance(command, link.Add):
                _add(engine, command, front)
            elif isinstance(command, link.Abort):
                for job_id in command.job_ids:
                    engine.abort(job_id)
            elif isinstance(command, link.LoadAdapter):
                loads.start(command.files)
            elif isinstance(command, link.Keep):
                front.send(link.Kept(engine.obey(command.order)))
            else:
                front.send(link.PrefixCacheReset(engine.reset_prefix_cache()))
        for answer in loads.answers():
            front.send(answer)
        front.send(link.Report(engine.step(), engine.scheduler.load()))


def _add(engine: Engine, command: link.Add, front: Front) -> None:
    """The front knows every obstacle but one: the first jobs after an order settle the weights, which may fail."""
    try:
        engine.check_ready()
    except EngineDeadError:
        raise
    except TokenmillError as error:
        ends = [Update(job.id, [], "error", error=str(error)) for job in command.jobs()]
        front.send(link.Report(ends, engine.scheduler.load()))
    else:
        for job in command.jobs():
            engine.add(job)


def start(front: Front) -> Engine:
    while not isinstance(settings := next(front.commands(wait=True)), link.Start):
        import_torch()  # while the front is still finding the model
        import_module("tokenmill.core.startup")
    config = settings.config()
    tokenizer = Tokenizer(config.tokenizer_folder) if config.tokenizer_folder else None
    can_constrain = config.model.pooler is None and build_in_background(config, tokenizer)
    engine = Engine(config, tokenizer)
    if engine.device == "cuda" and engine.pooler is not None:
        warm_up_pooling(engine)
    elif engine.device == "cuda":
        warm_up(engine, with_adapters=config.args.enable_lora, with_masks=can_constrain)
    gc.freeze()  # a full collection of torch's objects would stall a step for 100 ms
    front.send(link.Ready(engine.scheduler.limits, engine.device, engine.dtype))
    return engine


def main() -> int:
    front = Front(processes.attach_to_parent())
    try:
        serve(start(front), front)
    except (BrokenPipeError, ConnectionResetError):
        return 0
    except Exception as error:
        front.send(link.Failed.of(error))
    return 1


if __name__ == "__main__":
    sys.exit(main())
