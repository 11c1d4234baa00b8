"""Keeps what is slow to work out at start-up from one run to the next."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from tokenmill.config.environment import setting


def cached(key: str, compute: Callable[[], bytes]) -> bytes:
    """`key` must spell out all that the result depends on. A cache that is damaged or read-only only costs time."""
    default_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tokenmill"
    path = Path(setting("CACHE_ROOT") or default_root).expanduser() / "kernels" / sha256(key.encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        checksum, contents = stored[:32], stored[32:]
        if checksum == sha256(contents).digest():
            return contents
    contents = compute()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(sha256(contents).digest() + contents)
        Path(file.name).replace(path)  # whole or not at all, even if another engine is doing the same
    return contents
