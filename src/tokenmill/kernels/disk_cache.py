"""Keeps what is slow to work out at start-up from one run to the next. A damaged or read-only cache only costs time."""

import os
import stat
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from tokenmill.config.environment import cache_root
from tokenmill.logs import logger


def cached(key: str, compute: Callable[[], bytes]) -> bytes:
    """`key` must spell out all that the result depends on."""
    with suppress(OSError):
        if path := Entry(key).find("result"):
            return path.read_bytes()
    contents = compute()
    with suppress(OSError):
        Entry(key).store("result", contents)
    return contents


class Entry:
    """The files that are kept under one key.

    A file's name on disk begins with the digest of its contents. So damage shows, and engines that write at once never
    replace a file with a different one, which is why there is no lock.
    """

    def __init__(self, key: str, root: Path | None = None) -> None:
        self._name = _digest(key.encode())
        self._root = root or _default_root()

    def find(self, name: str) -> Path | None:
        """A whole file that was stored under this name."""
        for root in filter(None, [self._root, _spare_root()]):
            with suppress(OSError):
                for path in (root / self._name).iterdir():
                    digest, _, own_name = path.name.partition(".")
                    if own_name == name and _digest(path.read_bytes()) == digest:
                        return path
        return None

    def store(self, name: str, contents: bytes) -> Path:
        relative = Path(self._name, f"{_digest(contents)}.{name}")
        try:
            return _write(self._root / relative, contents)
        except OSError as error:
            spare = _spare_root(create=True) or _root_of_this_process()
            _warn_once(self._root, error.strerror, spare)
            return _write(spare / relative, contents)


def _write(path: Path, contents: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"draft-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents)
        return draft.replace(path)  # an engine that has the old file open or mapped keeps it
    finally:
        draft.unlink(missing_ok=True)


def _digest(contents: bytes) -> str:
    return sha256(contents).hexdigest()[:32]


def tritons_root() -> Path | None:
    """Where the user wants what Triton compiles, if not with the rest."""
    if folder := os.environ.get("TRITON_CACHE_DIR", "").strip():
        return Path(folder)
    return Path(home, ".triton", "cache") if (home := os.environ.get("TRITON_HOME")) else None


def _default_root() -> Path:
    root = cache_root() / "kernels"
    try:
        return root.expanduser()
    except RuntimeError:  # a container's user may have no home at all
        return _spare_root(create=True) or _root_of_this_process()


def _spare_root(*, create: bool = False) -> Path | None:
    """A folder among the temporary files. What it holds is run as code, so nobody else may be able to write to it."""
    with suppress(OSError):
        root = Path(tempfile.gettempdir(), f"tokenmill-kernels-{os.geteuid()}")
        if create:
            root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077:
            return root
    return None


@cache
def _root_of_this_process() -> Path:
    return Path(tempfile.mkdtemp(prefix="tokenmill-kernels-"))


@cache
def _warn_once(root: Path, cause: str | None, spare: Path) -> None:
    logger.warning(
        "Cannot write to %s (%s), so compiled kernels are kept in %s; to keep them for good, make it writable or name "
        "another folder in TOKENMILL_CACHE_ROOT, or in TRITON_CACHE_DIR if that is set.",
        *(root, cause, spare),
    )
