"""A batch job from start to exit. Whatever can be refused is refused before the model loads."""

import asyncio
import random
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, closing, contextmanager, nullcontext
from types import FrameType
from typing import NoReturn

import uvloop

from tokenmill.api.remote import RemoteEngine
from tokenmill.batch.pipeline import Pipeline
from tokenmill.batch.results import Kept, Results
from tokenmill.batch.scrapes import answering_scrapes
from tokenmill.batch.sink import Sink
from tokenmill.batch.source import open_source
from tokenmill.batch.summary import Summary
from tokenmill.config.batch_options import BatchArgs
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import EngineDeadError
from tokenmill.logs import logger
from tokenmill.server import listener
from tokenmill.server.adapters import check_modules
from tokenmill.server.memory import tend_memory
from tokenmill.server.reporting import Reporting
from tokenmill.server.service import Service

_RESUME = "The rows written so far are safe; run again with --resume for the rest."


def run_batch(engine_args: EngineArgs, server_args: ServerArgs, args: BatchArgs) -> None:
    signal.signal(signal.SIGTERM, _leave)
    with open_source(args.input_file, args.output_tmp_dir) as source, closing(Sink(args, source)) as sink:
        source.survey()
        results, rows = Results(engine_args.model, source), source.rows()
        kept = results.compare(sink.earlier_lines(), rows, sink.name) if args.resume else Kept()
        summary = Summary(source.num_rows, kept)
        if kept.num_rows == source.num_rows:
            sink.begin(kept.num_bytes)
        else:
            if kept.num_rows:
                logger.info("Resuming after %d of %d rows.", kept.num_rows, source.num_rows)
                # Otherwise rows with no seed would repeat the first rows' draws, and like prompts get like replies.
                engine_args.seed = random.Random(f"{engine_args.seed} {kept.num_rows}").getrandbits(31)
            with _started(engine_args, server_args, args.enable_metrics) as (service, scrapes):
                sink.begin(kept.num_bytes)
                with _advising(sink), summary.following(service.engine):
                    uvloop.run(_until_signalled(scrapes, lambda: Pipeline(service, results, sink, summary).run(rows)))
        sink.finish()
    summary.report()


@contextmanager
def _started(
    engine_args: EngineArgs, args: ServerArgs, with_metrics: bool
) -> Iterator[tuple[Service, AbstractAsyncContextManager[None]]]:
    """The engine as the routes know it, and what serves its metrics."""
    with ExitStack() as stack:
        claimed = stack.enter_context(listener.claim(args)) if with_metrics else None
        reporting = stack.enter_context(closing(Reporting(args)))
        check_modules(args.lora_modules, engine_args)
        engine = stack.enter_context(closing(RemoteEngine(engine_args)))
        service = Service(engine, args, is_paced=True)
        metrics = reporting.observe(engine, service.model_names[0])
        if args.lora_modules:
            asyncio.run(service.adapters.load_all(args.lora_modules))
        tend_memory()
        yield service, nullcontext() if claimed is None else answering_scrapes(metrics, claimed, args)


@contextmanager
def _advising(sink: Sink) -> Iterator[None]:
    try:
        yield
    except EngineDeadError as error:
        raise EngineDeadError(f"{error} {_RESUME}" if sink.is_file else str(error)) from None
    except SystemExit:
        logger.warning("Stopped. %s", _RESUME if sink.is_file else "The output lacks its last rows.")
        raise


async def _until_signalled(
    scrapes: AbstractAsyncContextManager[None], work: Callable[[], Coroutine[None, None, None]]
) -> None:
    """A signal cancels the work at a wait, where an exception could land in the middle of anything."""
    loop, task, heard = asyncio.get_running_loop(), asyncio.create_task(work()), []

    def stop(number: int) -> None:
        heard.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as a shell leaves SIGINT for a job in the background
            loop.add_signal_handler(number, stop, number)
    async with scrapes:
        await asyncio.wait([task])
    if heard and task.cancelled():
        _leave(heard[0])
    task.result()


def _leave(number: int, frame: FrameType | None = None) -> NoReturn:
    raise SystemExit(128 + number)
