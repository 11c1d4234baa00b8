"""Keeps what Triton compiles for our kernels, with their launchers and its driver, in `disk_cache`.

Triton's own cache fails where it cannot write, and trusts what it finds: a cut-off file raises at every start, or ends
the process. The user's own kernels still go to that cache, and a cache manager of the user's gets ours too.
"""

import functools
import json
import os
import platform
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton.compiler import compiler
from triton.runtime import cache as tritons_cache

from tokenmill import __version__
from tokenmill.kernels.disk_cache import Entry, cached, tritons_root

# Triton's keys leave these out: 3.2's for a launcher has no version at all, nor a kernel's its global constants.
_VERSIONS = (__version__, triton.__version__, sys.implementation.cache_tag, platform.machine())
_thread = threading.local()


def run_as_ours(launch: Callable[..., object], /, *args: Any, **options: Any) -> object:
    """Whatever this call makes Triton compile is kept in our cache."""
    _install()
    try:
        _thread.is_ours = True
        return launch(*args, **options)
    finally:
        _thread.is_ours = False


class _CheckedFiles:
    """Has the methods of Triton's CacheManager. A group is found only if each of its files is whole."""

    def __init__(self, key: str) -> None:
        self._entry = Entry(repr((key, _VERSIONS)), tritons_root())

    def get_file(self, filename: str) -> str | None:
        path = self._entry.find(filename)
        return None if path is None else str(path)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        return str(self._entry.store(filename, data if isinstance(data, bytes) else str(data).encode()))

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        if (listing := self._entry.find(f"{filename}.group")) is None:
            return None
        group = {name: self.get_file(name) for name in json.loads(listing.read_bytes())}
        return group if all(group.values()) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(list(group)), f"{filename}.group")


def _manager(key: str, **purpose: bool) -> object:
    """With a purpose, Triton wants the folder in which a developer dumps or overrides a kernel."""
    if getattr(_thread, "is_ours", False) and not purpose:
        return _CheckedFiles(key)
    return tritons_cache.FileCacheManager(key, **purpose)


@functools.cache
def _install() -> None:
    """Not through TRITON_CACHE_MANAGER, which child processes would inherit."""
    if hasattr(triton, "knobs"):
        triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or _manager
    elif "TRITON_CACHE_MANAGER" not in os.environ:  # before Triton 3.4
        vars(tritons_cache)["__cache_cls"] = _manager
    for module in (tritons_cache, compiler):  # its home differs between releases
        if hasattr(module, "triton_key"):
            module.triton_key = _remembered(module.triton_key)


def _remembered(hash_triton: Callable[[], str]) -> Callable[[], str]:
    """Triton hashes its own 400 MB in every process. The hash stays the same as long as the files do."""

    @functools.cache
    def triton_key() -> str:
        package = Path(triton.__file__).parent
        paths = sorted([*package.rglob("*.py"), *package.glob("_C/libtriton.*")])
        files = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
        return cached(repr(("Triton's hash", triton.__version__, files)), lambda: hash_triton().encode()).decode()

    return triton_key
