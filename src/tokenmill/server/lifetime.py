"""The server from start to exit: a quick failure, a drain on SIGTERM, and an exit that shows the engine's death."""

import asyncio
import logging
import os
import signal
import socket
import ssl
from contextlib import closing
from types import FrameType
from typing import NoReturn

import uvicorn
import uvloop
from starlette.applications import Starlette

from tokenmill.api.observer import Observer
from tokenmill.api.remote import RemoteEngine
from tokenmill.config.environment import seconds_setting
from tokenmill.config.host import allow_many_connections
from tokenmill.config.options import EngineArgs
from tokenmill.config.pooler import Pooler
from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import EngineDeadError, ValidationError
from tokenmill.logs import logger
from tokenmill.server import listener
from tokenmill.server.adapters import check_modules
from tokenmill.server.app import connect, create_app
from tokenmill.server.connection import Connection
from tokenmill.server.errors import StoppedError
from tokenmill.server.memory import tend_memory
from tokenmill.server.service import Service

LINGER_SECONDS = 2  # after the engine's death, so that a probe can see the 503
FLUSH_SECONDS = 2  # for the last replies to reach clients that are slow to read them


def serve(engine_args: EngineArgs, args: ServerArgs) -> None:
    """Returns after a signal. Raises if the start fails or the last replica dies."""
    signal.signal(signal.SIGTERM, _leave_during_start)
    _prepare_process()
    with listener.claim(args) as claimed:
        app = create_app(args)
        config = _uvicorn_config(app, args)
        check_modules(args.lora_modules, engine_args)
        with closing(app.state.reporting), closing(RemoteEngine(engine_args)) as engine:
            server = _Server(config, connect(app, engine, args))
            if args.lora_modules:
                asyncio.run(server.service.adapters.load_all(args.lora_modules))
            with listener.explaining(args):  # another server may have been waiting for the same port
                claimed.listen(listener.BACKLOG)
            logger.info("Serving %s at %s.", server.service.model_names[0], listener.address_of(claimed, args))
            if (pooler := engine.config.model.pooler) is not None:
                logger.info("It generates no text. To try it, POST to %s", _example_for(pooler))
            tend_memory()
            uvloop.run(server.run_on(claimed))
            if server.engine_death is not None:
                raise server.engine_death


def _example_for(pooler: Pooler) -> str:
    if pooler.tasks[0] == "classify" and pooler.width == 1:
        return '/v1/rerank: {"query": "Where is Paris?", "documents": ["In France.", "Cats sleep."]}'
    path = {"embed": "/v1/embeddings", "classify": "/classify"}.get(pooler.tasks[0], "/pooling")
    return f'{path}: {{"input": "A first text"}}'


def _leave_during_start(number: int, frame: FrameType | None) -> NoReturn:
    raise SystemExit(0)


def _prepare_process() -> None:
    # With the tokenizer's shared threads, one huge batch of prompts would hold up every other request's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    allow_many_connections()


class _Relay(logging.Handler):
    """Passes uvicorn's warnings and errors to our log. Its other lines say nothing that ours do not."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError):
            return  # a client outstayed the drain, and another line counts those
        logger.log(record.levelno, "%s", record.getMessage().strip(), exc_info=record.exc_info)


def _uvicorn_config(app: Starlette, args: ServerArgs) -> uvicorn.Config:
    uvicorns = logging.getLogger("uvicorn")
    uvicorns.handlers, uvicorns.propagate = [_Relay()], False
    config = uvicorn.Config(
        app,
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning" if args.uvicorn_log_level == "info" else args.uvicorn_log_level,
        access_log=False,
        backlog=listener.BACKLOG,
        timeout_keep_alive=seconds_setting("HTTP_TIMEOUT_KEEP_ALIVE") or 5,  # type: ignore[arg-type]
        timeout_graceful_shutdown=args.shutdown_timeout + FLUSH_SECONDS,  # type: ignore[arg-type]
        ssl_keyfile=args.ssl_keyfile,
        ssl_certfile=args.ssl_certfile,
        ssl_ca_certs=args.ssl_ca_certs,
        ssl_cert_reqs=args.ssl_cert_reqs,
        ssl_ciphers=args.ssl_ciphers or "",  # empty is Python's own choice
    )
    if not args.ssl_certfile and (args.ssl_keyfile or args.ssl_ca_certs or args.ssl_cert_reqs or args.ssl_ciphers):
        raise ValidationError("TLS needs a certificate; add --ssl-certfile.", parameter="ssl_certfile")
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise ValidationError(
            f"TLS cannot be set up ({error}); check --ssl-certfile, --ssl-keyfile, --ssl-ca-certs and --ssl-ciphers.",
            parameter="ssl_certfile",
        ) from None
    return config


class _Server(uvicorn.Server, Observer):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self.service = service
        self.engine_death: EngineDeadError | None = None
        self._is_ending_engine = False

    async def run_on(self, listening: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self.service.engine.attach()
        for replica in self.service.engine.replicas:
            replica.observers.append(self)
        try:
            await self.serve([listening])
        finally:
            self._end_engine()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, it does not raise the signal again at the end: a drain is a success."""
        self._loop.call_soon_threadsafe(self._drain)

    def died(self, error: EngineDeadError) -> None:
        if self.service.engine.failure is not None and not self._is_ending_engine:
            self.engine_death = error
            self.config.timeout_graceful_shutdown = FLUSH_SECONDS
            self._loop.call_later(LINGER_SECONDS, setattr, self, "should_exit", True)

    def _drain(self) -> None:
        service = self.service
        if service.is_draining:  # a second signal
            self.force_exit = True
            return self._end_engine()
        service.is_draining = self.should_exit = True
        timeout = service.args.shutdown_timeout
        if service.num_generating:
            logger.info("Stopping; %d running requests have %g s to finish.", service.num_generating, timeout)
        self._loop.call_later(timeout, self._end_engine)

    def _end_engine(self) -> None:
        self._is_ending_engine = True
        self.service.engine.close(StoppedError("The server stopped before this request finished. Send it again."))
