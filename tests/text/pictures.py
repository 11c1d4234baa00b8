"""Pictures of one colour, and a host on loopback that serves them."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def picture(colour="red", size=(3, 2), mode="RGB"):
    return pytest.importorskip("PIL.Image").new(mode, size, colour)


def encoded(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data_or_url):
    url = data_or_url if isinstance(data_or_url, str) else data_url(data_or_url)
    return {"type": "image_url", "image_url": {"url": url}}


class Host(ThreadingHTTPServer):
    """/COLOUR is a picture, and /to/URL a redirect. /held answers once `release` is set. The rest misbehave."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.other_name = (f"http://{name}:{self.server_port}" for name in ("127.0.0.1", "localhost"))
        self.asked, self.release = [], threading.Event()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, target = self.path[1:].partition("?")[0].partition("/")
        if name in ("to", "loop"):
            return self._send(302, Location=target or "/loop")
        if name in ("huge", "short"):
            return self._send(200, b"a", **{"Content-Length": 2**40 if name == "huge" else 2})
        if name.startswith("slow"):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if name == "slow-body" else b"Header: "))
            while not self.server.release.wait(0.02):
                self.wfile.write(b"a")
        if name == "held":
            self.server.release.wait()
        self._send(404) if name == "missing" else self._send(200, encoded(picture(name.replace("held", "red"))))

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with Host() as server:
        server.handle_error = lambda *_: None  # the client hangs up on purpose
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        yield server
        server.release.set()
        server.shutdown()
