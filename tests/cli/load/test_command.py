import json
import shutil
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

from tests.cli.load.mock import CHUNKED, DONE, GOOD, ThenClose, chunks, event, stream, token, usage, whole
from tests.server.running import PATIENCE_SECONDS, Server, mishap


def test_against_our_server(command, model):
    with Server(model) as server:
        flags = ("--base-url", server.url, "--num-prompts", 40, "--input-len", 20, "--output-len", 10)
        flags += ("--result-filename", "result.json")
        completions, chats = command(*flags), command(*flags, "--backend", "openai-chat")
        too_long = command(*flags, "--input-len", 500)
        broken = command(*flags, "--extra-body", json.dumps(mishap("nan")))
    for run in (completions, chats):
        assert (run.status, run.result["completed"], run.result["total_output_tokens"]) == (0, 40, 400)
        assert 0 < run.result["median_ttft_ms"] <= run.result["p99_ttft_ms"]
        assert all(name in run.out for name in ("TTFT", "TPOT", "ITL"))
    assert completions.result["total_input_tokens"] == 800 < chats.result["total_input_tokens"]
    assert too_long.status == 1 and "HTTP 400" in too_long.err
    assert broken.status == 1 and "NaN" in broken.err


def test_flags_reach_the_request(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    bench(
        *("--base-url", f"http://127.0.0.1:{mock.port}/proxy/", "--endpoint", "/generate", "--served-model-name", "m"),
        *("--temperature", 0, "--top-p", 0.5, "--top_k", 4, "--logprobs", 2, "--extra-body", '{"top_p": 0.9}'),
        *("--header", "X-One=a=b", "User-Agent=me", "--header", "X-Two=2", "--use-beam-search"),
    )
    path, headers, body, _ = mock.seen[0]
    assert path == "/proxy/generate"
    assert [headers[name] for name in ("Authorization", "X-One", "X-Two")] == ["Bearer secret", "a=b", "2"]
    assert headers.get_all("User-Agent") == ["me"]
    expected = {"model": "m", "temperature": 0, "top_p": 0.9, "top_k": 4, "logprobs": 2, "stream": True}
    assert expected.items() <= body.items() and body["use_beam_search"] is True


def test_the_first_listed_model_is_used_with_the_tokenizer_of_its_root(command, mock, model):
    mock.answers(whole(200, {"data": [{"id": "first", "root": model}, {"id": "second"}]}), GOOD)
    assert command("--port", mock.port, "--num-prompts", 1).status == 0
    assert [request.path for request in mock.seen] == ["/v1/models", "/v1/completions"]
    assert mock.bodies[1]["model"] == "first" and isinstance(mock.bodies[1]["prompt"], str)


@pytest.mark.parametrize(("answer", "words"), [(whole(401, {"error": "No"}), "401: No"), (whole(200, []), "empty")])
def test_no_list_of_models(command, mock, answer, words):
    mock.answers(answer)
    run = command("--port", mock.port)
    assert run.status == 1 and words in run.err and "--model" in run.err


def test_tokens_come_from_the_usage_and_one_connection_serves_all(bench, mock):
    result = bench("--num-warmups", 2).result
    assert [result[f"total_{name}"] for name in ("input_tokens", "output_tokens", "output_chunks")] == [21, 15, 6]
    assert len(mock.seen) == 5 and len({request.peer_port for request in mock.seen}) == 1


def test_without_usage_chunks_are_counted_and_the_user_is_told(bench, mock):
    mock.answers(stream(token(), token("stop")))
    run = bench("--input-len", 10)
    assert (run.result["total_input_tokens"], run.result["total_output_tokens"]) == (30, 6)
    assert "3 replies came with no usage" in run.err


@pytest.mark.parametrize(("flags", "at_once"), [(("--max-concurrency", 4), 4), ((), 12)])
def test_concurrency(command, mock, flags, at_once):
    together = threading.Barrier(at_once, timeout=PATIENCE_SECONDS)
    mock.answer = lambda request: (together.wait(), GOOD)[1]
    usual = ("--port", mock.port, "--model", "m", "--skip-tokenizer-init", "--result-filename", "result.json")
    result = command(*usual, "--num-prompts", 12, *flags).result
    assert (result["completed"], result["max_concurrent_requests"]) == (12, at_once)


def test_the_rate_holds_requests_back(bench):
    assert bench("--request-rate", 30).result["duration"] > 0.09  # a busy machine only makes it longer


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (whole(429, {"error": {"message": "Too\nmany."}}), "HTTP 429: Too many"),
        (whole(404, {"detail": "Not Found"}), "HTTP 404: Not Found"),
        (stream(token(), event(error={"message": "It died"}), DONE), "Error in the stream: It died"),
        (stream(token(), event(object="error", message="It died"), DONE), "Error in the stream: It died"),
        (stream(token(), b'error: {"message": "It died"}\n\n', DONE), "Error in the stream: It died"),
        (stream(token("abort"), usage(1, 1), DONE), "finish_reason 'abort'"),
        (stream(token(), b"data: {oops\n\n", DONE), "not a chunk of OpenAI's API: {oops"),
        (stream(token()), "no finish_reason and no [DONE]"),
        (stream(DONE), "no streamed output"),
        (whole(200, {"choices": [{"text": "whole"}]}), "no streamed output"),
        (ThenClose(CHUNKED + chunks(token(), b"data: {")), "cut during the response"),
        (ThenClose(b""), "without an answer"),
        (b"SSH-2.0\r\n", "not HTTP"),
    ],
)
def test_a_failure_is_shown_and_left_out(bench, mock, answer, cause):
    mock.answers(answer, GOOD)
    run = bench("--save-detailed")
    assert (run.status, run.result["completed"], run.result["failed"]) == (0, 2, 1)
    assert run.result["output_lens"] == [0, 5, 5]
    assert cause in run.out and cause in run.result["errors"][0]


@pytest.mark.parametrize("answer", [b"", CHUNKED + chunks(token(), b": ping\n\n")])
def test_a_stall_fails_the_request(bench, mock, answer):
    mock.answers(answer)
    run = bench("--stall-timeout", 0.05, "--num-prompts", 1)
    assert run.status == 1 and ("--stall-timeout" in run.err or "no answer" in run.err)


def test_a_refused_connection_fails_the_run(bench):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run = bench("--port", deaf.getsockname()[1])
    assert (run.status, run.result["failed"], run.result["mean_ttft_ms"]) == (1, 3, None)
    assert "Connection refused" in run.err.splitlines()[-1]


@pytest.mark.parametrize(
    "answers",
    [
        [ThenClose(b"HTTP/1.0 200 OK\r\n\r\n" + token() + usage(7, 5) + DONE)],
        [ThenClose(GOOD)],
        [GOOD, ThenClose(b""), GOOD],
        [b"HTTP/1.1 103 Early Hints\r\n\r\n" + GOOD],
    ],
)
def test_other_habits_of_servers_are_no_failures(bench, mock, answers):
    mock.answers(*answers)
    assert bench().result["total_output_tokens"] == 15


def test_a_quoted_key_is_not_shown(bench, mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-0123456789")
    mock.answers(whole(401, {"error": "sk-0123456789 is wrong"}))
    run = bench()
    assert "[key] is wrong" in run.out and "0123456789" not in str(run)


def test_the_ready_check_waits(bench, mock):
    mock.answers(whole(503, {}), GOOD)
    assert (bench("--ready-check-timeout-sec", PATIENCE_SECONDS).result["failed"], len(mock.seen)) == (0, 5)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https(bench, mock, monkeypatch):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert", "key")
    mock.socket = context.wrap_socket(mock.socket, server_side=True)
    url = ("--base-url", f"https://127.0.0.1:{mock.port}")
    assert "--insecure" in bench(*url).err and not mock.seen
    assert bench(*url, "--insecure").result["completed"] == 3
    monkeypatch.setenv("SSL_CERT_FILE", "cert")
    long = stream(event(choices=[{"text": "x" * 50_000}]), DONE)  # several records each way
    mock.answer = lambda request: ThenClose(long)
    assert bench(*url, "--input-len", 20_000).result["completed"] == 3
    assert "mismatch" in bench("--base-url", f"https://localhost:{mock.port}").err.lower()


def test_result_files(command, mock):
    usual = ("--port", mock.port, "--model", "owner/m", "--skip-tokenizer-init", "--num-prompts", 1)
    command(*usual)
    assert not list(Path().iterdir())
    command(*usual, "--save-result", "--result-dir", "new/folder", "--max-concurrency", 2, "--metadata", "tp=1")
    (path,) = Path("new/folder").glob("openai-infqps-concurrency2-m-*.json")
    command(*usual, "--append-result", "--result-filename", path, "--percentile-metrics", "e2el", "--goodput", "ttft:0")
    first, second = map(json.loads, path.read_text().splitlines())
    assert {"request_rate": "inf", "model_id": "owner/m", "tp": "1", "request_goodput": None}.items() <= first.items()
    assert second["request_goodput"] == 0 and "p99_e2el_ms" in second and "p99_ttft_ms" not in second


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ramp-up-strategy linear", "--ramp-up-strategy is a flag of vLLM's"),
        ("--dataset-name sonnet", "sharegpt"),
        ("--num-prompts 0", "from 1"),
        ("--request-rate nan", "above 0"),
        ("--random-range-ratio 1", "below 1"),
        ("--percentile-metrics ttfb", "ttft,tpot"),
        ("--metric-percentiles 101", "0 to 100"),
        ("--goodput itl:5", "ttft:200"),
        ("--extra-body [1]", "JSON object"),
        ("--header key", "NAME=VALUE"),
        ("--header a:b=c", "cannot be sent"),
        ("--base-url 127.0.0.1", "http://HOST:PORT"),
        ("--dataset-path data", "--dataset-name"),
        ("--dataset-name custom", "--dataset-path"),
        ("--endpoint /v1/chat/completions", "openai-chat"),
        ("--backend openai-chat --skip-tokenizer-init", "needs a tokenizer"),
        ("--tokenizer ./nowhere", "--skip-tokenizer-init"),
        ("--result-filename .", "Cannot write"),
    ],
)
def test_a_bad_flag_gets_one_line_before_any_request(bench, mock, flags, words):
    run = bench(*flags.split())
    errors = [line for line in run.err.splitlines() if "warning" not in line]
    assert run.status != 0 and not mock.seen
    assert len(errors) == 1 and words in errors[0]


@pytest.mark.parametrize("flags", ["--burstiness 2", "--custom-output-len 5", "--trust-remote-code", "--insecure"])
def test_a_flag_that_changes_nothing_says_so(bench, flags):
    run = bench(*flags.split())
    assert run.status == 0 and f"{flags.split()[0]} changes nothing" in run.err
