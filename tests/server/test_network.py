"""The key, TLS, CORS, prefixes, Unix sockets and users' middleware."""

import http.client
import json
import shutil
import socket
import ssl
import subprocess

import pytest

from tests.server.running import Server, eventually, mishap
from tokenmill.config.server_options import ServerArgs
from tokenmill.server import listener, page
from tokenmill.server.routes import all_routes

PATH, BODY = "/v1/completions", {"prompt": [69], "max_tokens": 2}
OPEN_PATHS = {"/health", "/ping", "/version", "/metrics", "/metrics/", *page.PATHS}
KEY = {"Authorization": "Bearer s3cret-one"}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(model):
    flags = ("--api-key", "s3cret-one", "s3cret-two", "--root-path", "/llm", "--allowed-origins", f'["{ORIGIN}"]')
    with Server(model, *flags, "--enable-request-id-headers", environment={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        yield server


def test_the_key_guards_all_but_the_listed_routes(guarded):
    others = [
        ("GET", "/openapi.json"),
        ("POST", "/reset_prefix_cache"),
        ("GET", "/nothing"),
        ("GET", "/metrics/"),
        ("GET", "/v1/models/"),
        ("GET", "/health/../load"),
    ]
    for method, path in [*((route.method, route.path) for route in all_routes()), *others]:
        for prefix in ("", "/llm"):
            answer = guarded.ask(prefix + path.replace("{model:path}", "name"), method=method)
            assert answer.status == (200 if path in OPEN_PATHS else 401), path
            if path.startswith("/v1/messages"):
                assert answer.json()["error"]["type"] == "authentication_error"
            else:
                assert path in OPEN_PATHS or answer.json() == {"error": "Unauthorized"}


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *((each, 200) for each in ("Bearer s3cret-one", "bearer s3cret-two")),
        *((each, 401) for each in ("Bearer s3cret", "Bearer s3cret-one1", "Bearer ", "s3cret-one", "Bearer \xe9")),
    ],
)
def test_only_a_whole_key_opens(guarded, header, status):
    assert guarded.ask(f"{PATH}?key=s3cret-one", BODY, {"Authorization": header}).status == status
    assert "s3cret" not in guarded.log


def test_routes_answer_under_the_root_path_and_without_it(guarded):
    assert [guarded.ask(prefix + PATH, BODY, KEY).status for prefix in ("", "/llm", "/llmx")] == [200, 200, 404]
    assert guarded.ask("/llm/openapi.json", headers=KEY).json()["servers"] == [{"url": "/llm"}]
    assert guarded.open("/llm").url.endswith("/llm/")


def test_cors_admits_the_listed_origins_only(guarded, server):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        preflight = server.ask(
            PATH, headers=headers | {"Access-Control-Request-Headers": "authorization"}, method="OPTIONS"
        )
        return preflight.headers["Access-Control-Allow-Origin"]

    assert (allowed(guarded, ORIGIN), allowed(guarded, "https://other.example")) == (ORIGIN, None)
    assert guarded.ask(PATH, BODY, {"Origin": ORIGIN}).headers["Access-Control-Allow-Origin"] == ORIGIN  # on a 401 too
    assert allowed(server, ORIGIN) is None
    assert server.ask(PATH, BODY, {"Origin": ORIGIN, "Content-Type": "text/plain"}).status == 415  # needs no preflight


def test_a_request_id_comes_back_in_the_header_and_the_reply(guarded):
    for given in ({}, {"X-Request-Id": "mine"}):
        answer = guarded.ask(PATH, BODY, KEY | given)
        assert answer.json()["id"] == f"cmpl-{answer.headers['X-Request-Id']}"
    assert answer.headers["X-Request-Id"] == "mine"


def test_a_path_cannot_forge_a_line_of_the_log(guarded):
    guarded.ask("/%0Atokenmill:%20forged%1B[2J", headers=KEY)
    assert "forged" in guarded.log and "\ntokenmill: forged" not in guarded.log and "\x1b" not in guarded.log


def test_an_offer_of_http2_as_javas_client_makes_it_is_passed_over(server):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    for _ in range(2):
        connection.request("POST", PATH, json.dumps(BODY), offer)
        assert json.load(connection.getresponse())["choices"][0]["text"] == "aa"


def status_of_health(connection):
    connection.request("GET", "/health")
    with connection.getresponse() as response:
        return response.status


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes its certificate with openssl")
def test_tls_with_client_certificates(start_server, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = ("--ssl-keyfile", key, "--ssl-certfile", certificate, "--ssl-ca-certs", certificate)
    server = start_server(*files, "--ssl-cert-reqs", int(ssl.CERT_REQUIRED))
    assert server.url.startswith("https://")

    context = ssl.create_default_context(cafile=certificate)
    with pytest.raises(OSError):
        status_of_health(http.client.HTTPSConnection("127.0.0.1", server.port, context=context))
    context.load_cert_chain(certificate, key)
    assert status_of_health(http.client.HTTPSConnection("127.0.0.1", server.port, context=context)) == 200


def test_a_unix_socket_is_reused_after_a_kill_and_never_taken_from_a_live_server(start_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"

    def status():
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(path))
        return status_of_health(connection)

    first = start_server("--uds", path)
    assert first.url == f"unix:{path}"
    assert start_server("--uds", path).wait() == 1 and status() == 200
    first.process.kill()
    first.wait()
    second = start_server("--uds", path)
    assert second.url and status() == 200
    second.process.terminate()
    assert second.wait() == 0 and not path.exists()


def test_a_unix_socket_is_not_taken_from_a_server_that_is_still_loading(tmp_path_factory):
    path = tmp_path_factory.mktemp("uds") / "s"
    args = ServerArgs(uds=str(path))
    with listener.claim(args):
        with pytest.raises(ValueError, match="choose another --uds"), listener.claim(args):
            pass
        assert path.is_socket()


MIDDLEWARE = """
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["X-Stamp"] = "function"
    return response

class Teapot:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["path"] != "/tea":
            return await self.app(scope, receive, send)
        await send({"type": "http.response.start", "status": 418, "headers": []})
        await send({"type": "http.response.body"})
"""


def test_users_middleware_of_both_kinds(start_server, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MIDDLEWARE)
    monkeypatch.syspath_prepend(tmp_path)
    server = start_server("--middleware", "mine.Teapot", "--middleware", "mine.stamp")
    assert (server.ask("/tea").status, server.ask("/tea").headers["X-Stamp"]) == (418, "function")
    assert server.ask(PATH, BODY | {"stream": True}).events()[-1]["choices"][0]["finish_reason"] == "length"
    assert server.ask(PATH, BODY | {"n": 0}).status == 400
    with server.open(PATH, {"prompt": [69], "max_tokens": 250, "stream": True} | mishap("slow")) as leaving:
        leaving.readline()
    eventually(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") < 250
