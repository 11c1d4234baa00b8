"""Limits, overload, and clients that leave or dawdle."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.running import PATIENCE_SECONDS, eventually, mishap
from tokenmill.server.bodies import compute

pytestmark = pytest.mark.slow

PATH = "/v1/completions"
QUICK = {"prompt": [69], "max_tokens": 2}
ENDLESS = {"prompt": [69], "max_tokens": 99_000} | mishap("slow")  # half an hour
LONG_CONTEXT = ("--max-model-len", 100_000, "--hf-overrides", '{"max_position_embeddings": 100000}')


def send(server, body, *, head=None):
    """A connection on which a request has been sent, and nothing read."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall((head or b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(data)) + data)
    return connection


def load(server):
    return tuple(server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting"))


def test_a_body_over_the_limit_is_refused_unread(server):
    with send(server, {}, head=b"POST /v1/completions HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_no_stated_length_is_refused_at_the_limit(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n")
        connection.sendall((b"100000\r\n" + b" " * 2**20 + b"\r\n") * 17)
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_headers_have_a_limit(server):
    assert server.ask("/health", headers={"Cookie": "a" * 60_000}).status == 200
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nCookie: ")
        for _ in range(64):
            connection.sendall(b"a" * 2**20)


@pytest.mark.parametrize(("depth", "status"), [(63, 200), (64, 400), (100_000, 400)])
def test_nesting_has_a_limit(server, depth, status):
    answer = server.ask(PATH, b'{"prompt": "a", "metadata": %b}' % (b"[" * depth + b"]" * depth))
    assert answer.status == status and (status == 200 or b"limit of 64" in answer.body)


def test_a_hopeless_prompt_is_refused_without_being_tokenized(server):
    assert b"characters" in server.ask(PATH, {"prompt": "a " * 4_000_000}).body


def test_a_huge_prompt_stalls_nobody_else(server):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(server.ask, PATH, {"prompt": "xz " * 400_000, "truncate_prompt_tokens": 5})
        num_served_meanwhile = 0
        while not huge.done():
            num_served_meanwhile += server.ask(PATH, QUICK).status == 200
    assert huge.result().status == 200 and num_served_meanwhile >= 5


def test_many_huge_bodies_leave_threads_for_others():
    async def main():
        release = threading.Event()
        huge = [asyncio.create_task(compute(2**21, release.wait)) for _ in range(40)]
        await asyncio.sleep(0)
        try:
            assert await asyncio.wait_for(compute(100_000, lambda: "served"), PATIENCE_SECONDS) == "served"
        finally:
            release.set()
            await asyncio.gather(*huge)

    asyncio.run(main())


def test_a_stream_of_prompt_scores_stalls_nobody_else(server):
    body = {"prompt": [69] * 250, "n": 128, "max_tokens": 0, "echo": True, "logprobs": 20, "stream": True}
    finished = server.metric("vllm:request_success_total") + 128
    with server.open(PATH, body) as stream, ThreadPoolExecutor(1) as pool:
        first_line = pool.submit(stream.readline)
        eventually(lambda: server.metric("vllm:request_success_total") >= finished)
        num_served_meanwhile = 0
        while not first_line.done():
            num_served_meanwhile += server.ask("/health").status == 200
        assert num_served_meanwhile >= 2 and stream.read().count(b"data: {") == 127


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 20}, {"prompt_logprobs": 20}])
def test_prompt_scores_have_a_limit(server, fields):
    error = server.ask(PATH, {"prompt": [[69] * 250] * 2, "n": 1024} | fields).json()["error"]
    assert (error["code"], error["param"]) == (400, list(fields)[-1])


def test_a_full_queue_answers_429_and_health_still_answers(start_server):
    server = start_server(*LONG_CONTEXT, "--max-num-seqs", 1, "--max-num-queued-reqs", 3, "--max-num-queued-tokens", 50)
    assert server.ask(PATH, QUICK | {"n": 4}).status == 400  # waiting would never help
    assert server.ask(PATH, {"prompt": [69] * 51}).status == 400
    with send(server, ENDLESS | {"n": 2}):
        eventually(lambda: load(server) == (1, 1))
        assert server.ask(PATH, {"prompt": [69] * 49}).status == 429
        with send(server, ENDLESS):
            eventually(lambda: load(server) == (1, 2))
            refusal = server.ask(PATH, QUICK | {"stream": True})
            assert (refusal.status, refusal.json()["error"]["code"], refusal.headers["Retry-After"]) == (429, 429, "1")
            assert (server.ask("/health").status, server.ask("/load").json()) == (200, {"server_load": 2})
    eventually(lambda: server.ask(PATH, QUICK).status == 200)


def test_a_client_that_leaves_stops_its_work(start_server):
    server = start_server(*LONG_CONTEXT, "--max-num-seqs", 1)
    for stream in (False, True):
        with send(server, ENDLESS | {"stream": stream}):
            eventually(lambda: load(server) == (1, 0))
            with send(server, ENDLESS | {"stream": stream, "n": 2}):
                eventually(lambda: load(server) == (1, 2))
            eventually(lambda: load(server) == (1, 0))
            assert server.metric("vllm:kv_cache_usage_perc") > 0
        eventually(lambda: load(server) == (0, 0))
        assert server.metric("vllm:kv_cache_usage_perc") == 0
    send(server, QUICK, head=b"POST /v1/completions HTTP/1.1\r\nContent-Length: 999\r\n\r\n").close()  # half a body
    assert server.ask("/load").json() == {"server_load": 0} and "Traceback" not in server.log


def test_a_reader_that_dawdles_stalls_nobody_and_loses_nothing(start_server):
    server = start_server(*LONG_CONTEXT)
    count = 15_000  # with these logprobs, more than the sockets hold
    with server.open(PATH, {"prompt": [69], "max_tokens": count, "logprobs": 20, "stream": True}) as unread:
        eventually(lambda: server.metric("vllm:generation_tokens_total") == count)
        assert server.ask(PATH, QUICK).status == 200
        frames = [json.loads(line[6:]) for line in unread if line.startswith(b"data: {")]
    assert "".join(frame["choices"][0]["text"] for frame in frames) == "a" * count


def test_priority_goes_first(start_server):
    server = start_server(*LONG_CONTEXT, "--max-num-seqs", 1)
    running = send(server, ENDLESS)
    eventually(lambda: load(server) == (1, 0))
    with send(server, ENDLESS), ThreadPoolExecutor(1) as pool:
        eventually(lambda: load(server) == (1, 1))
        urgent = pool.submit(server.ask, PATH, QUICK | {"priority": -1})
        eventually(lambda: load(server) == (1, 2))
        running.close()
        assert urgent.result().status == 200
