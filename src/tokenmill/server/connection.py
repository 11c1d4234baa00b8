"""uvicorn's fast HTTP protocol, with two gaps closed."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenmill.server.limits import MAX_HEADER_BYTES

# Java's HttpClient offers HTTP/2 on every plain connection. The parser would take the offer and skip the body.
_OFFER_OF_HTTP2 = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _num_header_bytes: int | None = 0  # None while a body is being read

    def data_received(self, data: bytes) -> None:
        if self._num_header_bytes is not None:
            if self._num_header_bytes > MAX_HEADER_BYTES:  # the parser would gather them without end
                return self.send_400_response(f"The headers are over the limit of {MAX_HEADER_BYTES >> 10} KiB.")
            self._num_header_bytes += len(data)
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _OFFER_OF_HTTP2.sub(b"", head + gap) + body
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._num_header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._num_header_bytes = 0
        super().on_message_complete()
