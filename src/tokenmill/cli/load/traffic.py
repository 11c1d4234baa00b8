"""Sends requests on a schedule."""

import asyncio
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

from tokenmill.cli.load.client import Client, ExchangeError
from tokenmill.cli.load.responses import Outcome, StreamedResponse


class Request(NamedTuple):
    message: bytes  # encoded beforehand, so that the work is not timed
    estimated_input_tokens: int


def arrival_times(count: int, rate: float, burstiness: float, seed: int) -> list[float]:
    """Seconds from the start. The gaps follow a gamma distribution, scaled so that the mean rate is exact."""
    rng = random.Random(seed)
    gaps = [1.0 if burstiness == math.inf else rng.gammavariate(burstiness, 1) for _ in range(count)]
    scale = count / rate / (sum(gaps) or 1)
    return [elapsed * scale for elapsed in itertools.accumulate(gaps)]


async def send(client: Client, request: Request) -> Outcome:
    response, exchange_error = StreamedResponse(perf_counter()), ""
    try:
        await client.exchange(request.message, response)
    except ExchangeError as error:
        exchange_error = str(error)
    outcome = response.outcome(request.estimated_input_tokens, exchange_error)
    return replace(outcome, error=client.without_key(outcome.error)) if outcome.error else outcome


async def send_all(
    client: Client,
    requests: Sequence[Request],
    arrivals: Sequence[float],
    max_concurrency: int | None,
    on_end: Callable[[], object] = lambda: None,
) -> list[Outcome]:
    slots = asyncio.Semaphore(max_concurrency or len(requests))

    async def send_in_slot(request: Request) -> Outcome:
        try:
            return await send(client, request)
        finally:
            slots.release()
            on_end()

    began, tasks = perf_counter(), []
    for request, arrival in zip(requests, arrivals, strict=True):
        if (early := began + arrival - perf_counter()) > 0:
            await asyncio.sleep(early)
        await slots.acquire()
        tasks.append(asyncio.create_task(send_in_slot(request)))
    return await asyncio.gather(*tasks)
