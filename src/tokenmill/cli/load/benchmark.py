"""One run from start to end: find the model, make the requests, warm up, measure, report."""

import argparse
import asyncio
import json
import os
import time
from contextlib import closing, suppress
from typing import Any

import uvloop

from tokenmill.cli.load import figures, report, traffic
from tokenmill.cli.load.client import Client, ExchangeError
from tokenmill.cli.load.datasets import Sample, draw_samples
from tokenmill.cli.load.flags import SAMPLING
from tokenmill.cli.load.responses import Outcome, WholeResponse
from tokenmill.config.host import allow_many_connections
from tokenmill.errors import TokenmillError
from tokenmill.logs import logger, progress_bar

_RETRY_SECONDS = 0.5
_BUSY_SHARE = 0.8  # of a core; past it, chunks wait to be read and their times are late


def run_benchmark(flags: argparse.Namespace) -> None:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    headers = [("Authorization", f"Bearer {key}")] * bool(key) + flags.header
    client = Client(flags.base_url, headers, insecure=flags.insecure, stall_seconds=flags.stall_timeout)
    allow_many_connections()
    date = time.strftime("%Y%m%d-%H%M%S")
    ready_by = time.monotonic() + flags.ready_check_timeout_sec

    served_name, model = (flags.model, flags.model) if flags.model else uvloop.run(_first_model(client, ready_by))
    path = report.prepare_path(flags, model, date) if flags.save_result else None
    requests = [
        traffic.Request(
            client.message(flags.endpoint, _body(flags, flags.served_model_name or served_name, sample)),
            sample.input_tokens,
        )
        for sample in draw_samples(flags, flags.tokenizer or model)
    ]
    began, outcomes = uvloop.run(_measure(flags, client, requests, ready_by))

    metrics, percentiles = flags.percentile_metrics, flags.metric_percentiles
    found = figures.summarize(outcomes, began, metrics, percentiles, dict(flags.goodput))
    print(*report.table(found, metrics, percentiles), sep="\n")
    if count := found["requests_without_usage"]:
        logger.warning("%d replies came with no usage, so each of their chunks is counted as one token.", count)
    if path:
        result = report.settings(flags, model, len(requests), date) | dict(flags.metadata) | found
        result |= figures.details(outcomes) if flags.save_detailed else {}
        report.save(path, result, append=flags.append_result)
        logger.info("The result is in %s.", path)
    if not found["completed"]:
        commonest = next(iter(found["failure_causes"]))
        raise TokenmillError(f"Every request failed. {commonest}. Check the server's address, key and model.")


async def _first_model(client: Client, ready_by: float) -> tuple[str, str]:
    """Its name in requests, and the repository or folder that it came from."""
    with closing(client):
        while True:
            response = WholeResponse()
            try:
                await client.exchange(client.message("/v1/models"), response)
            except ExchangeError as error:
                cause = str(error)
            else:
                with suppress(ValueError):
                    match json.loads(response.body):
                        case {"data": [{"id": str(name)} as card, *_]}:
                            return name, str(card.get("root") or name)
                cause = client.without_key(response.refusal()) or "The list is empty or unreadable"
            if time.monotonic() >= ready_by:
                raise TokenmillError(
                    f"/v1/models gave no model. {cause}. Check the server's address and key, or pass --model."
                )
            await asyncio.sleep(_RETRY_SECONDS)


def _body(flags: argparse.Namespace, model: str, sample: Sample) -> bytes:
    body: dict[str, Any] = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
    if flags.is_chat:
        body |= {
            "messages": [{"role": "user", "content": sample.prompt}],
            "max_completion_tokens": sample.output_tokens,
        }
    else:
        body |= {"prompt": sample.prompt, "max_tokens": sample.output_tokens}
    if flags.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": flags.logprobs} if flags.is_chat else {"logprobs": flags.logprobs}
    if flags.ignore_eos:
        body["ignore_eos"] = True
    if flags.use_beam_search:
        body["use_beam_search"] = True
    body |= {name: getattr(flags, name) for name in SAMPLING if getattr(flags, name) is not None}
    return json.dumps(body | (flags.extra_body or {}), separators=(",", ":")).encode()


async def _measure(
    flags: argparse.Namespace, client: Client, requests: list[traffic.Request], ready_by: float
) -> tuple[float, list[Outcome]]:
    """When the run began, and how each request went."""
    with closing(client):
        while flags.ready_check_timeout_sec and (cause := (await traffic.send(client, requests[0])).error):
            if time.monotonic() >= ready_by:
                raise TokenmillError(f"The server was not ready in time. {cause}. Raise --ready-check-timeout-sec.")
            await asyncio.sleep(_RETRY_SECONDS)
        if count := flags.num_warmups:
            warm_ups = await traffic.send_all(client, requests[:1] * count, [0] * count, flags.max_concurrency)
            if causes := [outcome.error for outcome in warm_ups if outcome.error]:
                logger.warning("%d of %d warm-up requests failed. %s.", len(causes), count, causes[0])

        arrivals = traffic.arrival_times(len(requests), flags.request_rate, flags.burstiness, flags.seed)
        shown = not flags.disable_tqdm
        with progress_bar(total=len(requests), description="Requests", unit="request", enabled=shown) as bar:
            began, cpu_before = time.perf_counter(), time.process_time()
            outcomes = await traffic.send_all(client, requests, arrivals, flags.max_concurrency, bar.update)
            seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_before
    if seconds > 1 and cpu_seconds > _BUSY_SHARE * seconds:
        logger.warning(
            "The load generator used %.0f%% of a core, so the server may be faster than these figures. "
            "Split the load among several.",
            100 * cpu_seconds / seconds,
        )
    return began, outcomes
