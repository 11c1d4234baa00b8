"""A server with several replicas of the stand-in engine."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.server.running import Server, eventually, mishap
from tests.server.test_lifetime import PATH, SLOW, events, has_ended, last_line
from tests.server.test_lifetime import pytestmark as needs_proc
from tests.server.test_metrics import PROMETHEUS_ACCEPTS, families

pytestmark = [needs_proc, pytest.mark.slow]
QUICK = {"prompt": [69], "max_tokens": 2}


def on(replica):
    return {"X-data-parallel-rank": str(replica)}


def by_replica(server, name, count=2, **labels):
    return [server.metric(name, engine=str(index), **labels) for index in range(count)]


@pytest.fixture(scope="module")
def pair(model):
    environment = {"TOKENMILL_SERVER_DEV_MODE": "1", "TOKENMILL_LOG_STATS_INTERVAL": "0.1"}
    with Server(model, "-dp", 2, "--max-num-queued-reqs", 12, environment=environment) as server:
        yield server


@pytest.fixture
def idle(pair):
    eventually(lambda: pair.ask("/reset_prefix_cache", {}).json()["success"])
    return pair


@pytest.mark.parametrize("accept", ["*/*", PROMETHEUS_ACCEPTS])
def test_each_replica_has_every_series(pair, accept):
    for family in families(pair, accept).values():
        labels = [sample.labels["engine"] for sample in family.samples]
        assert labels == ["0"] * (len(labels) // 2) + ["1"] * (len(labels) // 2)
    assert by_replica(pair, "tokenmill:replica_up") == [1, 1]


def test_a_burst_spreads_fills_one_queue_and_ends_with_its_clients(idle):
    with ExitStack() as stack:
        for index in range(4):
            stack.enter_context(idle.open(PATH, SLOW | {"prompt": [70] * 64 + [index], "max_tokens": 150, "n": 3}))
        eventually(lambda: by_replica(idle, "vllm:num_requests_running") == [6, 6])
        assert idle.ask(PATH, QUICK).status == 429
        assert not idle.ask("/reset_prefix_cache", {}).json()["success"]
        eventually(lambda: set(re.findall(r"Engine (\d+): .* Running: 6 reqs", idle.log)) == {"000", "001"})
    eventually(lambda: by_replica(idle, "vllm:num_requests_running") == [0, 0])


def test_a_conversation_stays_with_its_cache(idle):
    before, prompt = by_replica(idle, "vllm:prefix_cache_hits_total"), [80, 81]
    for turn in range(3):
        body = {"prompt": prompt, "max_tokens": 40, "return_token_ids": True}
        prompt = [*prompt, *idle.ask(PATH, body, None if turn else on(1)).json()["choices"][0]["token_ids"], 82]
    assert by_replica(idle, "vllm:prefix_cache_hits_total") == [before[0], before[1] + 32 + 80]


def test_the_prompts_of_one_request_are_shared_out(idle):
    before = by_replica(idle, "vllm:prompt_tokens_total")
    choices = idle.ask(PATH, {"prompt": [[69], [70], [71], [72]], "max_tokens": 2}).json()["choices"]
    assert [choice["text"] for choice in choices] == ["aa", "bb", "cc", "dd"]
    assert by_replica(idle, "vllm:prompt_tokens_total") == [count + 2 for count in before]


@pytest.mark.parametrize("rank", ["2", "-1", "one", "", "9" * 5000])
def test_a_bad_rank_is_refused_before_a_stream_begins(idle, rank):
    answer = idle.ask(PATH, QUICK | {"stream": True}, on(rank))
    assert (answer.status, answer.json()["error"]["param"]) == (400, "data_parallel_rank")


def test_replicas_are_lost_one_by_one_and_the_server_with_the_last(start_server):
    server = start_server("-dp", 4, environment={"VLLM_ENGINE_ITERATION_TIMEOUT_S": "1.5"})
    pids = server.replica_pids(4)
    with server.open(PATH, SLOW | mishap("hang"), on(0)):  # its client gives up before the watchdog does
        eventually(lambda: server.metric("vllm:generation_tokens_total") == 2)
    with server.open(PATH, SLOW | mishap("crawl"), on(3)) as bystander, ThreadPoolExecutor(1) as pool:
        raised = server.ask(PATH, SLOW | {"stream": False} | mishap("raise"), on(1))
        assert raised.status == 503 and re.match("Replica 1 .* fell off the bus", raised.json()["error"]["message"])
        killed = pool.submit(server.ask, PATH, SLOW, on(2))
        eventually(lambda: server.metric("vllm:num_requests_running", engine="2"))
        os.kill(pids[2], signal.SIGKILL)
        assert re.match("Replica 2 .* killed", killed.result().events()[-1]["error"]["message"])

        eventually(lambda: by_replica(server, "tokenmill:replica_up", 4) == [0, 0, 0, 1])
        assert eventually(lambda: all(map(has_ended, pids[:3])))
        for replica, cause in enumerate(["no progress for 1.5 s", "fell off the bus", "was killed"]):
            assert re.search(f"error: Replica {replica} has ended.*{cause}", server.log)
        assert by_replica(server, "vllm:num_requests_running", 4) == [0, 0, 0, 1]
        assert by_replica(server, "vllm:kv_cache_usage_perc", 3) == [0, 0, 0]
        assert [server.ask(*each).status for each in (["/health"], [PATH, QUICK], [PATH, QUICK])] == [200] * 3
        refused = server.ask(PATH, QUICK, on(2))
        assert refused.status == 400 and "has ended. Choose from 3" in refused.json()["error"]["message"]

        os.kill(pids[3], signal.SIGKILL)
        assert "none is left" in events(bystander)[-1]["error"]["message"] and server.ask("/health").status == 503
    assert server.wait() == 1 and "Replica 3 has ended" in last_line(server)


def test_sigterm_drains_every_replica(start_server):
    server, body = start_server("-dp", 2), SLOW | {"max_tokens": 20}
    with server.open(PATH, body) as first, server.open(PATH, body) as second:
        pids = server.replica_pids(2)
        server.process.terminate()
        for running in (first, second):
            assert "".join(event["choices"][0]["text"] for event in events(running)) == "a" * 20
    assert server.wait() == 0 and all(map(has_ended, pids)) and "error" not in server.log


@pytest.mark.parametrize("victim", ["front", "replica"])
def test_a_kill_during_the_start_leaves_no_orphan(start_server, victim):
    server = start_server("-dp", 2, environment={"STAND_IN_REPLICA_0": "hang"})
    pids = server.replica_pids(2)
    os.kill(server.process.pid if victim == "front" else pids[1], signal.SIGKILL)
    assert server.wait() != 0 and eventually(lambda: all(map(has_ended, pids)))
    assert victim == "front" or re.search("Replica 1 could not start.*killed", last_line(server))
