"""Noticing that files have been written to, without reading them."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

Stamp: TypeAlias = tuple[tuple[int, ...] | None, ...]


def stamp(paths: Iterable[Path]) -> Stamp:
    """Differs from an earlier stamp if any of the files was changed, replaced or deleted."""
    return tuple(map(_stamp, paths))


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
