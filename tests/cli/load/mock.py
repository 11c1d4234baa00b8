"""A server on loopback that answers with the very bytes that a test gives it."""

import json
import socketserver
import threading
from contextlib import suppress
from http.client import parse_headers
from typing import NamedTuple

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def token(finish_reason=None):
    return event(choices=[{"text": "x", "finish_reason": finish_reason}])


def usage(prompt_tokens, completion_tokens):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens})


def chunks(*pieces):
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


def stream(*events):
    return CHUNKED + chunks(*events, b"")


def whole(status, body):
    data = json.dumps(body).encode()
    return b"HTTP/1.1 %d Any\r\nContent-Length: %d\r\n\r\n%b" % (status, len(data), data)


GOOD = stream(token(), token("length"), usage(7, 5), DONE)


class Seen(NamedTuple):
    path: str
    headers: object
    body: object
    peer_port: int


class ThenClose(bytes):
    """An answer after which the server hangs up."""


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            while line := self.rfile.readline():
                headers = parse_headers(self.rfile)
                body = json.loads(self.rfile.read(int(headers.get("Content-Length", 0))) or "null")
                request = Seen(line.split()[1].decode(), headers, body, self.client_address[1])
                self.server.seen.append(request)
                self.wfile.write(answer := self.server.answer(request))
                if isinstance(answer, ThenClose):
                    return


class Mock(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.seen = []
        self.answer = lambda request: GOOD
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answers(self, *answers):
        """In turn, and then the last for ever."""
        self.answer = lambda request: answers[min(len(self.seen), len(answers)) - 1]

    @property
    def bodies(self):
        return [request.body for request in self.seen]
