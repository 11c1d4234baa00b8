"""Small functions that scripts import from vLLM."""

import socket
import uuid

from tokenmill.config.environment import setting


def random_uuid() -> str:
    return uuid.uuid4().hex


def get_ip() -> str:
    """TOKENMILL_HOST_IP, or else the address of this machine's name."""
    return setting("HOST_IP") or socket.gethostbyname(socket.gethostname())


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def destroy_model_parallel() -> None:
    """Scripts call it to get an engine's memory back. Here no global holds any, so deleting the engine is enough."""


def destroy_distributed_environment() -> None:
    """Ranks are processes of their own, so any process group in this one is the script's, and is left alone."""
