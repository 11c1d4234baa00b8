"""Small things that scripts import from vLLM."""

import gc
import logging
import socket
import uuid
from enum import Enum

from tokenmill.config.environment import setting


class UsageContext(str, Enum):
    """Scripts pass one to `from_engine_args`. It labels vLLM's usage reports, and Tokenmill sends none."""

    UNKNOWN_CONTEXT = "UNKNOWN_CONTEXT"
    LLM_CLASS = "LLM_CLASS"
    API_SERVER = "API_SERVER"
    OPENAI_API_SERVER = "OPENAI_API_SERVER"
    OPENAI_BATCH_RUNNER = "OPENAI_BATCH_RUNNER"
    ENGINE_CONTEXT = "ENGINE_CONTEXT"


def init_logger(name: str) -> logging.Logger:
    """A script's own logger, which its own logging configuration governs."""
    return logging.getLogger(name)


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


def cleanup_dist_env_and_memory() -> None:
    """Frees an engine that was deleted, but that a cycle of references still holds."""
    gc.collect()
