"""Keeps the pages of a mapped checkpoint from piling up as the process's resident memory."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor


class MappedPages:
    """The mappings of these files that these tensors lie in. Nobody may write to the tensors."""

    def __init__(self, paths: Iterable[Path], tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)  # while they live, nothing else can take their addresses
        addresses = [tensor.data_ptr() for tensor in self._tensors]
        # A tensor that was copied out of its file is in no such mapping; releasing its pages would lose it.
        self._ranges = [each for each in _mappings_of(paths) if any(address in each for address in addresses)]

    def release(self) -> None:
        """The pages stay in the system's file cache, and come back when they are next read."""
        for each in self._ranges:
            discard_pages(each)

    def close(self) -> None:
        self._ranges, self._tensors = [], []


def discard_pages(addresses: range) -> None:
    """Those that lie wholly within. A file's come back as the file has them, and any others as zeros."""
    start = addresses.start + -addresses.start % mmap.PAGESIZE
    size = (addresses.stop - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _mappings_of(paths: Iterable[Path]) -> list[range]:
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:  # not Linux
        return []
    files = {os.fsencode(path.resolve()) for path in paths}
    spans = [fields[0].split(b"-") for line in lines if (fields := line.split(maxsplit=5))[-1] in files]
    return [range(int(start, 16), int(end, 16)) for start, end in spans]
