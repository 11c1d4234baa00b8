"""Memory straight from the system: a page costs nothing until it is written, and goes back with its last tensor."""

import contextlib
import math
import mmap

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenmill.errors import CapacityError

HUGE_PAGE = 2 << 20
SLAB = 32 * HUGE_PAGE
ALIGNMENT = 128

Bytes = npt.NDArray[np.uint8]


def reserve(size: int, *, huge_pages: bool = False) -> Bytes:
    alignment = HUGE_PAGE if huge_pages else ALIGNMENT
    try:
        mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise CapacityError(
            f"The system refused {size / 2**30:.2f} GiB of memory. Use a smaller model or a smaller max_model_len."
        ) from error
    if huge_pages:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, dtype=np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size]


def reserve_tensor(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.from_numpy(reserve(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class WeightMemory:
    """Lays matrices end to end in huge pages, which most are too small to fill alone."""

    def __init__(self) -> None:
        self._unused: Bytes = np.empty(0, dtype=np.uint8)

    def take(self, size: int) -> Tensor:
        padded = size + -size % ALIGNMENT
        if padded > len(self._unused):
            self._unused = reserve(max(padded, SLAB), huge_pages=True)
        taken, self._unused = self._unused[:size], self._unused[padded:]
        return torch.from_numpy(taken)
