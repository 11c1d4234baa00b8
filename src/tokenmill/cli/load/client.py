"""An HTTP/1.1 client that does little for each chunk, so that it can read faster than a server can write."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol, cast
from urllib.parse import quote, urlsplit

import httptools

from tokenmill import __version__
from tokenmill.cli.load.tls import TlsLayer, make_context
from tokenmill.errors import ValidationError

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_MIN_KEY_CHARACTERS = 8  # a shorter key, such as "none", is a placeholder, and may be part of any word


class ExchangeError(Exception):
    """No whole response came. The message is the cause."""


class _UnansweredError(ExchangeError):
    """The connection closed before the first byte of a response."""


class Reader(Protocol):
    def begin(self, status: int) -> None: ...

    def feed(self, data: bytes, now: float) -> bool:
        """Takes a piece of the body, and says whether it was progress and not mere keep-alive."""


class Client:
    """Keeps connections for reuse, and opens as many as there are requests in flight."""

    def __init__(
        self, base_url: str, headers: Sequence[tuple[str, str]], *, insecure: bool, stall_seconds: float
    ) -> None:
        try:
            url = urlsplit(base_url)
            self._host = (url.hostname or "").encode("idna").decode()
            self._port = url.port or {"http": 80, "https": 443}[url.scheme]
            is_usable = url.scheme in ("http", "https") and self._host and not (url.query or "@" in url.netloc)
        except (ValueError, KeyError):
            is_usable = False
        if not is_usable:
            raise ValidationError(
                "The server's address cannot be read. Write --base-url as http://HOST:PORT or https://HOST:PORT, "
                "with no password or query."
            )
        self._prefix = url.path.rstrip("/")
        self._tls = make_context(insecure=insecure) if url.scheme == "https" else None
        self._headers = _header_lines(url.netloc, headers)
        self._keys = [value.rpartition(" ")[2] for name, value in headers if name.lower() == "authorization"]
        self._stall_seconds = stall_seconds
        self._idle: list[_Connection] = []
        self.last_progress = 0.0  # on any connection: a request may queue for long behind others that are moving

    def message(self, path: str, body: bytes | None = None) -> bytes:
        """A whole request: a POST, or with no body a GET."""
        target = quote(f"{self._prefix}/{path.lstrip('/')}", safe="/?&=%:@+,;").encode()
        if body is None:
            return b"GET %b HTTP/1.1\r\n%b\r\n" % (target, self._headers)
        return b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (target, self._headers, len(body), body)

    async def exchange(self, message: bytes, reader: Reader) -> None:
        while self._idle and not self._idle[-1].is_open:
            self._idle.pop()
        if self._idle:
            try:
                return await self._exchange_on(self._idle.pop(), message, reader)
            except _UnansweredError:
                pass  # a server may close a kept connection at any time, even while a request is on its way
        await self._exchange_on(await self._connect(), message, reader)

    def without_key(self, cause: str) -> str:
        """Some servers quote a wrong key, and results get shared."""
        for key in self._keys:
            cause = cause.replace(key, "[key]") if len(key) >= _MIN_KEY_CHARACTERS else cause
        return cause

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> "_Connection":
        try:
            return await asyncio.wait_for(self._open(), self._stall_seconds)
        except ssl.SSLCertVerificationError as error:
            cause = f"{error.verify_message}; name its authority in SSL_CERT_FILE, or pass --insecure"
        except ssl.SSLError as error:
            cause = f"TLS failed ({error.reason}); check that the server speaks https"
        except socket.gaierror:
            cause = "the name is unknown"
        except (OSError, asyncio.TimeoutError) as error:
            cause = os.strerror(number) if (number := getattr(error, "errno", None)) else "no answer"
        raise ExchangeError(f"Cannot connect to {self._host} port {self._port}: {cause}")

    async def _open(self) -> "_Connection":
        connection = _Connection(self)
        layer = TlsLayer(connection, self._tls, self._host) if self._tls else None
        await asyncio.get_running_loop().create_connection(lambda: layer or connection, self._host, self._port)
        try:
            if layer and (error := await layer.handshake):
                raise error
        except BaseException:
            connection.close()
            raise
        return connection

    async def _exchange_on(self, connection: "_Connection", message: bytes, reader: Reader) -> None:
        sent_at, ended = perf_counter(), connection.send(message, reader)
        try:
            while not ended.done():
                patience = max(sent_at, self.last_progress) + self._stall_seconds - perf_counter()
                if patience <= 0:
                    raise ExchangeError(f"The server sent nothing for {self._stall_seconds:g} s (--stall-timeout)")
                await asyncio.wait([ended], timeout=patience)
            if error := ended.result():
                raise error
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)


class _Connection(asyncio.Protocol):
    """One request at a time. The methods that begin with `on_` are the parser's callbacks."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._parser = httptools.HttpResponseParser(self)
        self._ended: asyncio.Future[ExchangeError | None] | None = None
        self._heard_at: float | None = None
        self._is_framed = self._ends_at_close = False

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    def send(self, message: bytes, reader: Reader) -> "asyncio.Future[ExchangeError | None]":
        ended = self._ended = asyncio.get_running_loop().create_future()
        self._reader, self._heard_at = reader, None
        self._is_framed = self._ends_at_close = False
        if self.is_open:
            self._transport.write(message)
        else:
            self.connection_lost(None)
        return ended

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._ended is None:  # such as a 408 for an idle connection
            return self.close()
        self._heard_at = perf_counter()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._end(ExchangeError("The response is not HTTP/1.1"))
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self._heard_at is None:
            self._end(_UnansweredError("The server closed the connection without an answer"))
        else:
            self._end(None if self._ends_at_close else ExchangeError("The connection was cut during the response"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_framed |= name.decode("latin-1").lower() in _FRAMING_HEADERS

    def on_headers_complete(self) -> None:
        self._ends_at_close = not self._is_framed
        self._reader.begin(self._parser.get_status_code())

    def on_body(self, data: bytes) -> None:
        now = self._heard_at or 0.0
        if self._reader.feed(data, now):
            self._client.last_progress = now

    def on_message_complete(self) -> None:
        if self._parser.get_status_code() >= 200:  # others are interim
            self._end(None)
            if not self._parser.should_keep_alive():
                self.close()

    def _end(self, error: ExchangeError | None) -> None:
        if self._ended is not None:
            self._ended.set_result(error)
            self._ended = None


def _header_lines(host: str, given: Sequence[tuple[str, str]]) -> bytes:
    headers = {"host": host, "content-type": "application/json", "user-agent": f"tokenmill/{__version__}"}
    for name, value in given:
        if not _HEADER_NAME.fullmatch(name) or not value.isprintable() or name.lower() in _FRAMING_HEADERS:
            raise ValidationError(f"The header {name!r} cannot be sent. Check --header and OPENAI_API_KEY.")
        headers[name.lower()] = value
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
