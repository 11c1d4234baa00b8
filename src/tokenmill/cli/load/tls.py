"""TLS between a socket and a protocol.

The event loop's own layer reads until OpenSSL raises an exception, which for a small chunk costs more than all the rest
of the client. This one stops when its input is used up.
"""

import asyncio
import ssl
from typing import cast

_MAX_RECORD_BYTES = 2**14  # so one read takes a whole record


def make_context(*, insecure: bool) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class TlsLayer(asyncio.Protocol):
    """A protocol to the socket, and a transport to `inner`. `handshake` gives None, or what made it fail."""

    def __init__(self, inner: asyncio.Protocol, context: ssl.SSLContext, host: str) -> None:
        self._inner = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self.handshake: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()

    def write(self, data: bytes) -> None:
        self._session.write(data)
        self._flush()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(cast(asyncio.Transport, self))
        self.data_received(b"")

    def data_received(self, data: bytes) -> None:
        self._incoming.write(data)
        records, has_ended = [], False
        try:
            if not self.handshake.done():
                self._session.do_handshake()
                self._flush()
                self.handshake.set_result(None)
            while self._incoming.pending and not has_ended:
                records.append(self._session.read(_MAX_RECORD_BYTES))
                has_ended = not records[-1]
        except ssl.SSLWantReadError:
            self._flush()
        except ssl.SSLError as error:
            self._fail_handshake(error)
            has_ended = True
        if plain := b"".join(records):
            self._inner.data_received(plain)
        if has_ended:
            self.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._fail_handshake(ConnectionResetError())
        self._inner.connection_lost(error)

    def _flush(self) -> None:
        if self._outgoing.pending and not self.is_closing():
            self._transport.write(self._outgoing.read())

    def _fail_handshake(self, error: OSError) -> None:
        if not self.handshake.done():
            self.handshake.set_result(error)
