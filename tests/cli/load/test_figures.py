"""Times are invented here, so every figure is known exactly."""

import itertools
import math
import statistics

import pytest

from tests.cli.load.mock import DONE, event, token, usage
from tokenmill.cli.load.figures import details, summarize
from tokenmill.cli.load.flags import METRICS
from tokenmill.cli.load.report import table
from tokenmill.cli.load.responses import Outcome, StreamedResponse
from tokenmill.cli.load.traffic import arrival_times

OUTCOMES = [
    Outcome(10.0, [10.1, 10.2, 10.5], input_tokens=20, output_tokens=5),
    Outcome(10.0, error="HTTP 500"),
    Outcome(10.2, [10.5, 12.0], input_tokens=30, output_tokens=4),
    Outcome(11.0, [11.8], input_tokens=10, output_tokens=1),
]


def test_figures_of_known_timings():
    figures = summarize(OUTCOMES, 10.0, METRICS, [25, 99.5], {})
    expected = {
        "duration": 2,
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 60,
        "total_output_tokens": 10,
        "total_output_chunks": 6,
        "request_throughput": 1.5,
        "output_throughput": 5,
        "total_token_throughput": 35,
        "max_output_tokens_per_s": 7,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 400,
        "median_ttft_ms": 300,
        "std_ttft_ms": statistics.pstdev([100, 300, 800]),
        "p25_ttft_ms": 200,
        "p99.5_ttft_ms": 795,
        "mean_tpot_ms": 300,  # of 100 and 500; a reply of one token has none
        "median_itl_ms": 300,  # of 100, 300 and 1500
        "median_e2el_ms": 800,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    assert figures["failure_causes"] == {"HTTP 500": 1}
    assert details(OUTCOMES)["ttfts"] == pytest.approx([0.1, None, 0.3, 0.8])
    rows = [" ".join(row.split()) for row in table(figures, ["ttft"], [25])]
    assert {"Time to first token (TTFT) 400.00 300.00 200.00", "Failed requests 1", "1 HTTP 500"} <= set(rows)


@pytest.mark.parametrize(("limits", "good"), [({"ttft": 350}, 2), ({"tpot": 150}, 2), ({"ttft": 350, "e2el": 900}, 1)])
def test_goodput_counts_the_requests_within_every_limit(limits, good):
    assert summarize(OUTCOMES, 10.0, [], [], limits)["request_goodput"] == good / 2


def test_a_figure_with_no_data_is_null_and_not_zero():
    assert summarize(OUTCOMES[3:], 10.0, METRICS, [99], {})["p99_itl_ms"] is None
    assert summarize(OUTCOMES[1:2], 10.0, METRICS, [99], {})["output_throughput"] is None


def read(pieces):
    """Piece i arrives at second i + 1."""
    response = StreamedResponse(0.0)
    response.begin(200)
    for second, piece in enumerate(pieces, 1):
        response.feed(piece, second)
    return response.outcome(3)


def test_the_role_and_the_usage_are_no_tokens():
    deltas = [{"role": "assistant", "content": ""}, {"role": "assistant", "reasoning": "a"}, {"content": ""}]
    outcome = read([*(event(choices=[{"delta": delta}]) for delta in deltas), usage(7, 9), DONE])
    assert (list(outcome.chunk_times), outcome.input_tokens, outcome.output_tokens) == ([2, 3], 7, 9)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_events_may_be_split_anywhere(line_end):
    data = (b": ping\n\n" + token() + token("stop") + usage(7, 9)).rstrip().replace(b"\n", line_end)
    for cut in range(len(data)):
        outcome = read([data[:cut], data[cut:]])
        assert (outcome.error, len(outcome.chunk_times), outcome.output_tokens) == ("", 2, 9)


@pytest.mark.parametrize(("burstiness", "variation"), [(0.25, 2), (1, 1), (math.inf, 0)])
def test_arrivals_keep_the_rate_and_vary_with_the_burstiness(burstiness, variation):
    times = arrival_times(10_000, 50, burstiness, seed=0)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[-1] == pytest.approx(200)
    assert statistics.pstdev(gaps) * 50 == pytest.approx(variation, abs=0.1)


def test_with_no_rate_everything_arrives_at_once():
    assert arrival_times(3, math.inf, 1, seed=0) == [0, 0, 0]
