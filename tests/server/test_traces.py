"""Traces, as OTLP receivers on loopback get them."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.server.running import eventually, mishap

grpc = pytest.importorskip("grpc")
messages = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")
services = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")
pytestmark = pytest.mark.slow

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
ONLY_AT_EXIT = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "10"}


@contextmanager
def grpc_receiver():
    batches = []

    class Service(services.TraceServiceServicer):
        def Export(self, request, context):
            batches.extend(request.resource_spans)
            return messages.ExportTraceServiceResponse()

    receiver = grpc.server(ThreadPoolExecutor(1))
    services.add_TraceServiceServicer_to_server(Service(), receiver)
    port = receiver.add_insecure_port("127.0.0.1:0")
    receiver.start()
    try:
        yield f"127.0.0.1:{port}", batches
    finally:
        receiver.stop(0).wait()


@contextmanager
def http_receiver():
    batches = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                batches.extend(messages.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}", batches
        finally:
            receiver.shutdown()


def plain(value):
    kind = value.WhichOneof("value")
    return list(map(plain, value.array_value.values)) if kind == "array_value" else getattr(value, kind)


def attributes(holder):
    return {each.key.removeprefix("gen_ai."): plain(each.value) for each in holder.attributes}


def spans(batches):
    return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]


@pytest.mark.parametrize(("receiver", "protocol"), [(grpc_receiver, {}), (http_receiver, HTTP)], ids=["grpc", "http"])
def test_a_request_is_one_span_under_its_clients_and_the_exit_flushes_it(start_server, receiver, protocol):
    with receiver() as (endpoint, batches):
        flags = ("--otlp-traces-endpoint", endpoint, "--served-model-name", "parrot")
        server = start_server(*flags, environment=protocol | ONLY_AT_EXIT)
        body = {"prompt": [10, 11, 12], "n": 2, "max_tokens": 5, "top_p": 0.5}
        context = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "a=b"}
        reply = server.ask("/v1/completions", body, context).json()
        server.ask("/v1/completions", body, {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00"})  # not sampled
        server.ask("/v1/completions", body, {"traceparent": "nonsense"})
        server.ask("/v1/completions", body, context | {"tracestate": "= nonsense"})
        server.process.terminate()
        assert server.wait() == 0

    span, orphan, stateless = spans(batches)
    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex(), span.trace_state) == (TRACE_ID, PARENT_ID, "a=b")
    assert (orphan.parent_span_id, stateless.parent_span_id.hex()) == (b"", PARENT_ID)
    assert attributes(batches[0].resource)["service.name"] == "tokenmill"
    found = attributes(span)
    phases = ("in_queue", "in_model_prefill", "in_model_decode")
    queue, prefill, decode = (found.pop(f"latency.time_{phase}") for phase in phases)
    assert min(queue, prefill, decode) > 0
    assert (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9 == pytest.approx(found["latency.e2e"], abs=1e-5)
    assert found == {
        "request.id": reply["id"],
        "request.n": 2,
        "request.max_tokens": 5,
        "request.temperature": 0.6,
        "request.top_p": 0.5,
        "response.model": "parrot",
        "response.finish_reasons": ["length", "length"],
        "usage.num_sequences": 2,
        "usage.prompt_tokens": 3,
        "usage.completion_tokens": 10,
        "latency.time_to_first_token": pytest.approx(queue + prefill),
        "latency.time_in_model_inference": pytest.approx(prefill + decode),
        "latency.e2e": pytest.approx(queue + prefill + decode),
    }
    assert all(line.startswith("tokenmill: ") and "warning" not in line for line in server.log.splitlines()), server.log


def test_aborts_failures_and_the_engines_death_are_traced(start_server):
    with grpc_receiver() as (endpoint, batches):
        environment = AT_ONCE | {"OTEL_SERVICE_NAME": "mine"}
        server = start_server("--otlp-traces-endpoint", f"grpc://{endpoint}", environment=environment)
        server.ask("/v1/completions", {"prompt": [10], **mishap("nan")})
        with server.open("/v1/completions", {"prompt": [10], "stream": True, **mishap("hang")}) as running:
            running.readline()
            eventually(lambda: server.metric("vllm:generation_tokens_total") == 4)
            server.open("/v1/completions", {"prompt": [10], "stream": True}).close()
            eventually(lambda: len(spans(batches)) == 2)
            os.kill(server.engine_pid, signal.SIGKILL)
            eventually(lambda: len(spans(batches)) == 3)

    failed, aborted, lost = spans(batches)
    assert [attributes(span)["response.finish_reasons"] for span in (failed, aborted)] == [["error"], ["abort"]]
    assert [span.status.code == span.status.STATUS_CODE_ERROR for span in spans(batches)] == [True, False, True]
    assert "latency.time_to_first_token" not in attributes(aborted)
    assert "killed" in lost.status.message
    assert attributes(batches[0].resource)["service.name"] == "mine"


def test_a_receiver_that_never_answers_holds_up_neither_requests_nor_the_exit(start_server):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        flags = ("--otlp-traces-endpoint", f"http://127.0.0.1:{mute.getsockname()[1]}")
        # The exporters would wait for an hour, and the queue overflows.
        limits = {"OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "3600"}
        limits |= {"OTEL_BSP_MAX_QUEUE_SIZE": "2", "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1"}
        servers = [start_server(*flags, environment=protocol | AT_ONCE | limits) for protocol in ({}, HTTP)]
        for server in servers:
            assert {server.ask("/v1/completions", {"prompt": [10]}).status for _ in range(10)} == {200}
            server.process.terminate()
        for server in servers:
            assert server.wait() == 0, server.log
            assert server.log.count("Traces may be lost") == 1
            assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("environment", "remedy"),
    [({"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "use grpc or http/protobuf"), (HTTP, "write http://")],
)
def test_bad_settings_stop_the_start(start_server, environment, remedy):
    server = start_server("--otlp-traces-endpoint", "127.0.0.1:1", environment=environment)
    assert server.wait() == 1
    (line,) = server.log.splitlines()
    assert remedy in line


def test_the_extra_is_needed_only_for_traces_and_named_before_the_model_loads(start_server):
    hidden = "import runpy, sys; sys.modules['opentelemetry'] = None; "
    launcher = ("-c", hidden + "runpy.run_module('tests.server.stand_in', run_name='__main__')", "serve")
    untraced = start_server(launcher=launcher)
    endless_load = {"STAND_IN_LOAD_SECONDS": "3600"}
    traced = start_server("--otlp-traces-endpoint", "127.0.0.1:1", launcher=launcher, environment=endless_load)
    assert traced.wait() == 1
    (line,) = traced.log.splitlines()
    assert "tokenmill[otel]" in line
    assert untraced.ask("/v1/completions", {"prompt": [10]}).status == 200
