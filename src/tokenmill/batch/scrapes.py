"""A job's metrics, for Prometheus to scrape."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenmill.config.server_options import ServerArgs
from tokenmill.logs import logger
from tokenmill.server import listener
from tokenmill.server.connection import Connection
from tokenmill.server.reporting.metrics import Metrics


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """They are the job's."""
        yield


@asynccontextmanager
async def answering_scrapes(metrics: Metrics, claimed: socket.socket, args: ServerArgs) -> AsyncIterator[None]:
    """At any path, as vLLM's does."""

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        body, content_type = metrics.exposition(Headers(scope=scope).get("accept", ""))
        await Response(body, headers={"Content-Type": content_type})(scope, receive, send)

    with listener.explaining(args):
        claimed.listen()
    logger.info("Metrics are at %s/metrics.", listener.address_of(claimed, args))
    config = uvicorn.Config(
        app, http=Connection, lifespan="off", ws="none", log_config=None, log_level="error", timeout_graceful_shutdown=1
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([claimed]))
    try:
        yield
    finally:
        server.should_exit = True
        await serving
