"""The socket that the server listens on. It is claimed before the model loads, and opened only afterwards."""

import errno
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenmill.config.server_options import ServerArgs
from tokenmill.errors import ValidationError

BACKLOG = 4096


@contextmanager
def claim(args: ServerArgs) -> Iterator[socket.socket]:
    with explaining(args):
        listener = _bind_file(Path(args.uds)) if args.uds else _bind_port(args.host or "0.0.0.0", args.port)
    try:
        yield listener
    finally:
        listener.close()
        if args.uds:
            Path(args.uds).unlink(missing_ok=True)


def address_of(listener: socket.socket, args: ServerArgs) -> str:
    if args.uds:
        return f"unix:{args.uds}"
    host, port, *_ = listener.getsockname()
    return f"{'https' if args.ssl_certfile else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


@contextmanager
def explaining(args: ServerArgs) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        place = args.uds or f"{args.host or '0.0.0.0'}:{args.port}"
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            remedy = f"stop what is using it, or choose another {'--uds' if args.uds else '--port'}"
        else:
            remedy = "check --uds" if args.uds else "check --host and --port"
        cause = getattr(error, "strerror", None) or error
        raise ValidationError(f"Cannot listen on {place} ({cause}); {remedy}.", parameter="port") from None


def _bind_port(host: str, port: int) -> socket.socket:
    # IPv4 first: "localhost" may have both kinds of address, and clients that ask for 127.0.0.1 must find it.
    family, kind, protocol, _, address = min(
        socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0]
    )
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # a restart need not wait for old connections
    listener.bind(address)
    return listener


def _bind_file(path: Path) -> socket.socket:
    if path.is_socket():
        # A server that is still loading refuses a stream too. To a datagram, any live one is of the wrong type instead.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:  # left by a server that was killed
                path.unlink()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    return listener
