"""An image from an allowed host. Each hop connects to the very name that was checked, so no proxy is used."""

import contextlib
import functools
import http.client
import reprlib
import socket
import ssl
import string
import threading
import time
from collections.abc import Collection, Iterator
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from tokenmill import checks
from tokenmill.errors import ValidationError
from tokenmill.text.images import limits
from tokenmill.text.images.limits import check_bytes, image_error

_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "tokenmill", "Accept": "image/jpeg, image/png, image/webp, */*;q=0.5"}


def checked_url(url: str, allowed_hosts: Collection[str]) -> SplitResult:
    """Errors name only the host, since the rest of a URL may hold a secret."""
    try:
        parts = urlsplit(url)
        is_plain = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        is_plain = False
    if not is_plain:
        raise image_error("The image's URL, or a redirect from it, is not http(s)://host/path with no user. Mend it.")
    if parts.hostname not in [host.lower() for host in allowed_hosts]:
        raise image_error(
            f"Images are not fetched from the host {_brief(parts.hostname)}. "
            "Send a data URL, or name the host in allowed_media_domains (--allowed-media-domains)."
        )
    return parts


def fetch(url: str, allowed_hosts: Collection[str]) -> bytes:
    deadline = time.monotonic() + limits.MAX_FETCH_SECONDS
    for _ in range(limits.MAX_REDIRECTS + 1):
        parts = checked_url(url, allowed_hosts)
        try:
            with _response(parts, deadline) as response:
                if response.status not in _REDIRECTS or not (target := response.getheader("Location")):
                    return _body(response)
                url = urljoin(url, target)
        except ValidationError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = checks.one_line(error)[:200] or type(error).__name__
            if time.monotonic() >= deadline:
                cause = f"it took over the limit of {limits.MAX_FETCH_SECONDS:g} s"
            raise image_error(
                f"The image could not be fetched from {_brief(parts.hostname)} ({cause}). "
                "Check its URL, or send a data URL."
            ) from None
    raise image_error(f"The image's URL redirects more than {limits.MAX_REDIRECTS} times. Send its final URL.")


@contextlib.contextmanager
def _response(parts: SplitResult, deadline: float) -> Iterator[http.client.HTTPResponse]:
    host, seconds = str(parts.hostname), max(deadline - time.monotonic(), 1e-3)
    if parts.scheme == "http":
        connection = http.client.HTTPConnection(host, parts.port or 80, timeout=seconds)
    else:
        connection = http.client.HTTPSConnection(host, parts.port or 443, timeout=seconds, context=_tls())
    with contextlib.closing(connection):
        connection.connect()
        # A socket's timeout starts again with every byte, so it would not stop a host that trickles.
        watchdog = threading.Timer(deadline - time.monotonic(), _hang_up, [connection.sock])
        watchdog.start()
        try:
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            connection.request("GET", quote(target, safe=string.punctuation), headers=_HEADERS)
            with connection.getresponse() as response:
                yield response
        finally:
            watchdog.cancel()
    if time.monotonic() >= deadline:  # a body with no stated length seems whole when it is cut off
        raise TimeoutError


def _body(response: http.client.HTTPResponse) -> bytes:
    if response.status != 200:
        raise http.client.HTTPException(f"it answered with status {response.status}")
    check_bytes(response.length or 0)
    body = response.read(limits.MAX_IMAGE_BYTES + 1)
    check_bytes(len(body))
    if response.length:
        raise http.client.HTTPException("the connection closed early")
    return body


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _brief(host: str | None) -> str:
    return repr(host) if len(host or "") <= 253 else reprlib.repr(host)
