"""An HTTP client for loopback that can also read slowly, and leave at any stage."""

import asyncio
import json
import socket
import struct
import time
from dataclasses import dataclass, field

import httptools

STAGES = ("in its headers", "in its body", "once sent", "while it waits", "at the status", "in the stream")
REUSE_SECONDS = 0.5  # far below the time after which the server closes an idle connection
SLOW_BYTES, SLOW_SECONDS, SLOW_READS = 512, 0.02, 100


@dataclass(frozen=True)
class Manner:
    is_slow: bool = False
    leaves: str | None = None  # one of STAGES
    pause: float = 0.0  # seconds, before it leaves while it waits or in the stream
    resets: bool = False  # the connection, instead of closing it


@dataclass
class Response:
    """Its methods are the parser's callbacks."""

    status: int = 0
    body: bytearray = field(default_factory=bytearray)
    is_whole: bool = False

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        self.is_whole = True


class Client:
    """One request at a time, on a connection that it keeps where it can."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._socket: socket.socket | None = None
        self._used_at = 0.0

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    async def ask(self, method: str, path: str, body: object = b"", manner: Manner | None = None) -> Response | None:
        """None if it left before the end. `body` is bytes, or anything else for JSON."""
        manner = manner or Manner()
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        cut = {"in its headers": len(head) // 2, "in its body": len(head) + len(content) // 2}.get(manner.leaves)
        response = None
        try:
            await self._connect(manner)
            await asyncio.get_running_loop().sock_sendall(self._socket, (head + content)[:cut])
            if manner.leaves == "while it waits":
                await asyncio.sleep(manner.pause)
            elif cut is None and manner.leaves != "once sent":
                response = await self._read(manner)
        finally:
            self._used_at = time.monotonic()
            if response is None or manner.is_slow:
                self._close(reset=manner.resets)
        return response

    async def _connect(self, manner: Manner) -> None:
        if manner.is_slow or time.monotonic() - self._used_at > REUSE_SECONDS:
            self._close()
        if self._socket is None:
            self._socket = socket.socket()
            self._socket.setblocking(False)
            if manner.is_slow:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await asyncio.get_running_loop().sock_connect(self._socket, ("127.0.0.1", self._port))

    async def _read(self, manner: Manner) -> Response | None:
        response = Response()
        parser, num_slow_reads = httptools.HttpResponseParser(response), SLOW_READS * manner.is_slow
        while not response.is_whole:
            if num_slow_reads := max(num_slow_reads - 1, 0):
                await asyncio.sleep(SLOW_SECONDS)
            data = await asyncio.get_running_loop().sock_recv(self._socket, SLOW_BYTES if num_slow_reads else 2**16)
            if not data:
                raise ConnectionError("the server closed the connection before the reply was whole")
            parser.feed_data(data)
            if manner.leaves == "at the status" and not response.is_whole:
                return None
            if manner.leaves == "in the stream" and response.body and not response.is_whole:
                return await asyncio.sleep(manner.pause)
        response.status = parser.get_status_code()
        return response

    def _close(self, *, reset: bool = False) -> None:
        if self._socket is not None:
            if reset:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._socket.close()
            self._socket = None
