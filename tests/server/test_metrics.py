"""/metrics, read with Prometheus's own parsers."""

import math
import os
import signal
from collections import Counter

import pytest
from prometheus_client import parser
from prometheus_client.openmetrics import parser as openmetrics_parser

from tests.server.running import Server, eventually, mishap
from tokenmill.server.reporting.histogram import Histogram

ODD_NAME = 'a "b"\\n\\\n# HELP c{d}'
PROMETHEUS_ACCEPTS = (
    "application/openmetrics-text;version=1.0.0;escaping=underscores;q=0.6,"
    "application/openmetrics-text;version=0.0.1;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"
)
LEVELS = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "gpu_cache_usage_perc")
TOKEN_SECONDS = ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80"
REQUEST_SECONDS = ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680"
LENGTHS = "1 2 5 10 20 50 100 200"
BOUNDS = {
    "time_to_first_token_seconds": ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560",
    "inter_token_latency_seconds": TOKEN_SECONDS,
    "time_per_output_token_seconds": TOKEN_SECONDS,
    "request_time_per_output_token_seconds": TOKEN_SECONDS,
    "e2e_request_latency_seconds": REQUEST_SECONDS,
    **{f"request_{phase}_time_seconds": REQUEST_SECONDS for phase in ("queue", "inference", "prefill", "decode")},
    **{f"request_{what}_tokens": LENGTHS for what in ("prompt", "generation", "params_max", "max_num_generation")},
    "request_params_n": "1 2 5 10 20",
    "iteration_tokens_total": "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384",
}
COUNTERS = """prompt_tokens generation_tokens num_preemptions prefix_cache_queries prefix_cache_hits request_success
    gpu_prefix_cache_queries gpu_prefix_cache_hits"""
OTHER_GAUGES = """cache_config_info engine_sleep_state gpu_prefix_cache_hit_rate num_requests_swapped
    cpu_cache_usage_perc cpu_prefix_cache_hit_rate avg_prompt_throughput_toks_per_s
    avg_generation_throughput_toks_per_s"""


def families(server, accept="*/*"):
    answer = server.ask("/metrics", headers={"Accept": accept})
    assert answer.status == 200
    reader = openmetrics_parser if "openmetrics" in answer.headers["Content-Type"] else parser
    found = reader.text_string_to_metric_families(answer.body.decode())
    return {family.name.removeprefix("vllm:"): family for family in found if family.name.startswith("vllm:")}


def values(server):
    """By name. The count of those that finished goes under the reason, and buckets are left out."""
    samples = [sample for family in families(server).values() for sample in family.samples if "le" not in sample.labels]
    return Counter({each.labels.get("finished_reason", each.name[len("vllm:") :]): each.value for each in samples})


def at_rest(server):
    return eventually(lambda: (now := values(server)) and not any(now[name] for name in LEVELS) and now)


def gains(server, **body):
    """The reply to a completion, and what it added to each series."""
    before = at_rest(server)
    reply = server.ask("/v1/completions", body).json()
    return reply, at_rest(server) - before


def pick(counts, expected):
    return {name: counts[name] for name in expected}


@pytest.fixture(scope="module")
def small(model):
    """Runs two sequences at once, and has blocks for only one that is as long as the context."""
    with Server(model, "--max-num-seqs", 2, "--num-gpu-blocks-override", 16) as server:
        yield server


@pytest.fixture(scope="module")
def unused(model):
    with Server(model, "--served-model-name", ODD_NAME, "--num-gpu-blocks-override", 99) as server:
        yield server


@pytest.mark.parametrize("accept", ["*/*", PROMETHEUS_ACCEPTS, "text/plain;version=1.0.0;escaping=allow-utf-8"])
def test_every_series_is_there_from_the_start_as_vllm_has_it(unused, accept):
    found = families(unused, accept)
    assert {name: family.type for name, family in found.items()} == {
        **dict.fromkeys([*LEVELS, *OTHER_GAUGES.split()], "gauge"),
        **dict.fromkeys(COUNTERS.split(), "counter"),
        **dict.fromkeys(BOUNDS, "histogram"),
    }
    for name, bounds in BOUNDS.items():
        labels = [sample.labels["le"] for sample in found[name].samples if "le" in sample.labels]
        assert labels == [*(str(float(bound)) for bound in bounds.split()), "+Inf"]
    (settings,) = found.pop("cache_config_info").samples
    assert (settings.value, settings.labels["block_size"], settings.labels["num_gpu_blocks"]) == (1, "16", "99")
    states = {sample.labels["sleep_state"]: sample.value for sample in found.pop("engine_sleep_state").samples}
    assert states == {"awake": 1, "weights_offloaded": 0, "discard_all": 0}
    samples = [sample for family in found.values() for sample in family.samples]
    assert {(each.labels["model_name"], each.labels["engine"], each.value) for each in samples} == {(ODD_NAME, "0", 0)}
    reasons = {sample.labels["finished_reason"] for sample in found["request_success"].samples}
    assert reasons == {"stop", "length", "abort", "error"}


@pytest.mark.parametrize(
    "accept", ["", ";;=,", "application/openmetrics-text;version=x.1;escaping=?", "text/plain;version=;version"]
)
def test_an_odd_accept_header_still_gets_metrics(unused, accept):
    assert "num_requests_waiting" in families(unused, accept)


def test_each_choice_counts_as_a_request(small):
    _, gained = gains(small, prompt=[10, 11, 12, 13, 14], n=3, max_tokens=7)
    expected = {
        "length": 3,
        "prompt_tokens_total": 15,
        "generation_tokens_total": 21,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 18,
        "time_per_output_token_seconds_count": 18,
        "request_time_per_output_token_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
        "request_prompt_tokens_sum": 15,
        "request_generation_tokens_sum": 21,
        "request_params_max_tokens_sum": 21,
        "request_params_n_count": 1,
        "request_params_n_sum": 3,
        "request_max_num_generation_tokens_sum": 7,
        "iteration_tokens_total_sum": 15 + 18,
    }
    assert pick(gained, expected) == expected
    queue, prefill, decode, inference = (
        gained[f"request_{phase}_time_seconds_sum"] for phase in ("queue", "prefill", "decode", "inference")
    )
    assert min(queue, prefill, decode) > 0
    assert gained["time_to_first_token_seconds_sum"] == pytest.approx(queue + prefill)
    assert gained["inter_token_latency_seconds_sum"] == pytest.approx(decode)
    assert gained["e2e_request_latency_seconds_sum"] == pytest.approx(queue + inference)


def test_a_stop_string_counts_as_a_stop_with_the_tokens_of_the_usage(small):
    reply, gained = gains(small, prompt="one two three", stop="two", max_tokens=200)
    expected = {"stop": 1, "abort": 0, "generation_tokens_total": reply["usage"]["completion_tokens"]}
    assert pick(gained, expected) == expected


def test_a_one_token_probe_has_no_time_between_tokens(small):
    _, gained = gains(small, prompt=[10], max_tokens=1)
    expected = {"length": 1, "inter_token_latency_seconds_count": 0, "request_time_per_output_token_seconds_count": 0}
    assert pick(gained, expected) == expected


def test_cache_hits_are_counted_in_tokens(small):
    for hits in (0, 32):
        _, gained = gains(small, prompt=list(range(100, 140)), max_tokens=1)
        for prefix in ("", "gpu_"):
            assert gained[f"{prefix}prefix_cache_queries_total"] == 40
            assert gained[f"{prefix}prefix_cache_hits_total"] == hits
        assert gained["iteration_tokens_total_sum"] == 40 - hits
    now = values(small)
    assert now["gpu_prefix_cache_hit_rate"] == now["prefix_cache_hits_total"] / now["prefix_cache_queries_total"]


def test_a_failure_is_counted_and_kept_out_of_the_latencies(small):
    _, gained = gains(small, prompt=[10, 11], max_tokens=9, **mishap("nan"))
    expected = {"error": 1, "generation_tokens_total": 2, "e2e_request_latency_seconds_count": 0}
    assert pick(gained, expected) == expected


def test_preemption_is_counted_and_counts_no_token_twice(small):
    _, gained = gains(small, prompt=[[20, 21], [22, 23]], max_tokens=200)
    assert gained["num_preemptions_total"] > 0
    assert (gained["prompt_tokens_total"], gained["generation_tokens_total"]) == (4, 400)


def test_gauges_show_the_load_and_fall_when_the_client_leaves(small):
    before = at_rest(small)
    body = {"prompt": [10, 11], "n": 5, "max_tokens": 250, "stream": True, **mishap("slow")}
    with small.open("/v1/completions", body) as response:
        response.readline()
        busy = values(small)
    assert (busy["num_requests_running"], busy["num_requests_waiting"]) == (2, 3)
    assert 0 < busy["kv_cache_usage_perc"] == busy["gpu_cache_usage_perc"] <= 1
    expected = {"abort": 5, "time_to_first_token_seconds_count": 2, "request_params_n_count": 0}
    assert pick(at_rest(small) - before, expected) == expected


def test_requests_wait_during_a_long_step_and_fail_with_the_engine(start_server):
    server = start_server()
    with server.open("/v1/completions", {"prompt": [10], "stream": True, **mishap("hang")}):
        eventually(lambda: values(server)["generation_tokens_total"] == 2)
        with server.open("/v1/completions", {"prompt": [10], "n": 2, "stream": True}) as queued:
            assert pick(values(server), LEVELS[:2]) == {"num_requests_running": 1, "num_requests_waiting": 2}
            os.kill(server.engine_pid, signal.SIGKILL)
            queued.read()
            assert pick(values(server), [*LEVELS, "error"]) == dict.fromkeys(LEVELS, 0) | {"error": 3}


def test_a_bound_belongs_to_its_own_bucket_and_the_sum_never_falls():
    histogram = Histogram([1, 2])
    for value in (-5, 1, 1.5, 2, 9):
        histogram.observe(value)
    assert (histogram.buckets(), histogram.total) == ([(1, 2), (2, 4), (math.inf, 5)], 13.5)
