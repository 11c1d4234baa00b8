"""From each request's outcome to the figures of a run, under the names that vLLM's result files have."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.cli.load.responses import Outcome


def summarize(
    outcomes: Sequence[Outcome],
    began: float,
    metrics: Sequence[str],
    percentiles: Sequence[float],
    limits_ms: Mapping[str, float],
) -> dict[str, Any]:
    """Failed requests are counted, and enter no other figure. A figure with nothing to go on is None."""
    completed = [outcome for outcome in outcomes if not outcome.error]
    duration = max((outcome.chunk_times[-1] - began for outcome in completed), default=0.0)
    input_tokens = sum(outcome.input_tokens for outcome in completed)
    output_tokens = sum(outcome.output_tokens for outcome in completed)
    latencies = [_latencies_ms(outcome) for outcome in completed]
    good = sum(all(each.get(metric, 0) <= limit for metric, limit in limits_ms.items()) for each in latencies)

    def per_second(count: int) -> float | None:
        return count / duration if duration else None

    figures = {
        "duration": duration,
        "completed": len(completed),
        "failed": len(outcomes) - len(completed),
        "failure_causes": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        "requests_without_usage": sum(not outcome.has_usage for outcome in completed),
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "total_output_chunks": sum(len(outcome.chunk_times) for outcome in completed),
        "request_throughput": per_second(len(completed)),
        "request_goodput": per_second(good) if limits_ms else None,
        "output_throughput": per_second(output_tokens),
        "total_token_throughput": per_second(input_tokens + output_tokens),
        "max_output_tokens_per_s": _busiest_second(completed, began),
        "max_concurrent_requests": _most_in_flight(completed),
    }
    for metric in metrics:
        if metric == "itl":
            values = np.concatenate([np.empty(0), *(np.diff(outcome.chunk_times) * 1000 for outcome in completed)])
        else:
            values = np.array([each[metric] for each in latencies if metric in each])
        figures |= {f"{name}_{metric}_ms": value for name, value in _spread(values, percentiles).items()}
    return figures


def details(outcomes: Sequence[Outcome]) -> dict[str, list[Any]]:
    """An entry for each request in the order sent, with times in seconds."""
    return {
        "input_lens": [outcome.input_tokens for outcome in outcomes],
        "output_lens": [outcome.output_tokens for outcome in outcomes],
        "start_times": [outcome.sent_at for outcome in outcomes],
        "ttfts": [None if outcome.error else outcome.chunk_times[0] - outcome.sent_at for outcome in outcomes],
        "itls": [np.diff(outcome.chunk_times).tolist() for outcome in outcomes],
        "errors": [outcome.error for outcome in outcomes],
    }


def percentile_name(percentile: float) -> str:
    return f"p{percentile:.10g}"


def _latencies_ms(outcome: Outcome) -> dict[str, float]:
    first, last = outcome.chunk_times[0], outcome.chunk_times[-1]
    seconds = {"ttft": first - outcome.sent_at, "e2el": last - outcome.sent_at}
    if outcome.output_tokens > 1:
        seconds["tpot"] = (last - first) / (outcome.output_tokens - 1)
    return {metric: value * 1000 for metric, value in seconds.items()}


def _spread(values: Any, percentiles: Sequence[float]) -> dict[str, float | None]:
    names = ["mean", "median", "std", *map(percentile_name, percentiles)]
    if not len(values):
        return dict.fromkeys(names)
    found = [values.mean(), np.median(values), values.std(), *np.percentile(values, percentiles)]
    return dict(zip(names, map(float, found), strict=True))


def _busiest_second(completed: Sequence[Outcome], began: float) -> float | None:
    """A chunk does not say how many tokens it holds, so it counts for its request's mean."""
    if not completed:
        return None
    seconds = np.concatenate([np.subtract(outcome.chunk_times, began) for outcome in completed]).astype(int)
    chunks = [len(outcome.chunk_times) for outcome in completed]
    tokens_per_chunk = np.divide([outcome.output_tokens for outcome in completed], chunks)
    return float(np.bincount(seconds, np.repeat(tokens_per_chunk, chunks)).max())


def _most_in_flight(completed: Sequence[Outcome]) -> int:
    changes = [(outcome.sent_at, 1) for outcome in completed] + [(outcome.chunk_times[-1], -1) for outcome in completed]
    return int(np.cumsum([0, *(change for _, change in sorted(changes))]).max())
