"""Starting, stopping and dying."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.server.running import Answer, Server, eventually, mishap

PATH = "/v1/completions"
SLOW = {"prompt": [69], "max_tokens": 250, "stream": True} | mishap("slow")  # five seconds
pytestmark = pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the engine's process in /proc")


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def last_line(server):
    return server.log.splitlines()[-1]


def events(response):
    return Answer(response.status, response.headers, response.read()).events()


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


@pytest.mark.parametrize("signal_all", [os.kill, os.killpg], ids=["the front", "every process"])
def test_sigterm_lets_running_requests_finish(start_server, signal_all):
    server = start_server()
    with server.open(PATH, SLOW | {"max_tokens": 40}) as running:
        engine = server.engine_pid
        signal_all(server.process.pid, signal.SIGTERM)
        eventually(lambda: refuses_connections(server))
        assert "".join(event["choices"][0]["text"] for event in events(running)) == "a" * 40
    assert server.wait() == 0 and has_ended(engine) and "Traceback" not in server.log


@pytest.mark.parametrize(("timeout", "num_signals"), [(0.1, 1), (60, 2)], ids=["timeout", "second signal"])
def test_a_drain_can_be_cut_short(start_server, timeout, num_signals):
    server = start_server("--shutdown-timeout", timeout)
    with server.open(PATH, SLOW | mishap("hang")) as running:
        for _ in range(num_signals):
            server.process.send_signal(signal.SIGINT)
            eventually(lambda: refuses_connections(server))
        error = events(running)[-1]["error"]
        assert error["code"] == 503 and "Send it again" in error["message"]
    assert server.wait() == 0 and "Traceback" not in server.log


def test_a_body_that_never_comes_does_not_spoil_the_exit(start_server):
    server = start_server("--shutdown-timeout", 0)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 100"
        server.process.terminate()
        assert server.wait() == 0 and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "was killed"), ("raise", "the card fell off the bus"), ("hang", "no progress for 2 s")],
)
def test_the_engines_death_fails_requests_and_health_and_then_the_process(start_server, fault, cause):
    server = start_server(environment={"VLLM_ENGINE_ITERATION_TIMEOUT_S": "2" if fault == "hang" else "60"})
    with server.open(PATH, SLOW) as streamed, ThreadPoolExecutor(1) as pool:
        whole = pool.submit(server.ask, PATH, SLOW | {"stream": False} | (mishap(fault) if fault != "kill" else {}))
        if fault == "kill":
            eventually(lambda: server.ask("/load").json()["server_load"] == 2)
            os.kill(server.engine_pid, signal.SIGKILL)
        assert whole.result().status == 500 and cause in whole.result().json()["error"]["message"]
        assert (server.ask("/health").status, server.ask(PATH, SLOW).status) == (503, 503)
        assert cause in events(streamed)[-1]["error"]["message"]
    assert server.wait() == 1 and cause in last_line(server)


def test_an_idle_engines_death_ends_the_server(start_server):
    server = start_server()
    assert server.url
    os.kill(server.engine_pid, signal.SIGSEGV)
    assert server.wait() == 1 and "crashed" in last_line(server)


@pytest.mark.parametrize("state", ["loading", "idle", "hung"])
def test_killing_the_front_leaves_no_orphan(start_server, state):
    server = start_server(environment={"STAND_IN_LOAD_SECONDS": "600" if state == "loading" else "0"})
    if state != "loading":
        server.open(PATH, SLOW | (mishap("hang") if state == "hung" else {"max_tokens": 1})).readline()
    engine = server.engine_pid
    server.process.kill()
    assert eventually(lambda: has_ended(engine))


def test_sigterm_during_the_start_is_a_clean_exit(start_server):
    server = start_server(environment={"STAND_IN_LOAD_SECONDS": "600"})
    engine = server.engine_pid
    server.process.terminate()
    assert server.wait() == 0 and eventually(lambda: has_ended(engine))


def test_a_taken_port_fails_before_the_model_loads(server, start_server):
    second = start_server("--port", server.port, environment={"STAND_IN_LOAD_SECONDS": "600"})
    assert second.wait() == 1 and f"127.0.0.1:{server.port}" in last_line(second) and "--port" in last_line(second)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--max-model-len", "9999"], "beyond the model's context"),
        (["--middleware", "no.such.thing"], "cannot be imported"),
        (["--ssl-certfile", "absent.pem"], "TLS cannot be set up"),
        (["--ssl-keyfile", "key.pem"], "--ssl-certfile"),
    ],
)
def test_a_failed_start_ends_with_its_cause(start_server, flags, cause):
    server = start_server(*flags)
    assert server.wait() == 1 and cause in last_line(server) and "Traceback" not in server.log


def test_a_fault_in_the_real_engines_start_reaches_the_last_line(model):
    with Server(model, "--device", "cpu", launcher=("-m", "tokenmill", "serve")) as server:  # it has no weights
        assert server.wait() == 1 and "safetensors" in last_line(server) and "Traceback" not in server.log
