"""Importing this switches to the sanitized libraries, and gives each tensor of the C kernels an allocation of its own.

The sanitizer guards only what malloc gave. It would miss an overrun in the package's own mappings, among matrices that
lie end to end, and in a recording's buffer that is larger than its present tensor.
"""

import ctypes

import numpy as np
import torch

from tests.sanitizers.address import LIBRARIES
from tokenmill.kernels.cpu import library, memory, recorder

MARGIN = 1024  # numpy hands out smaller blocks again without freeing them, which would leave them poisoned
poison = ctypes.CDLL(None)["__asan_poison_memory_region"]
poison.argtypes, poison.restype = [ctypes.c_void_p, ctypes.c_size_t], None


def reserve(size, *, huge_pages=False):
    block = np.zeros(size + 2 * MARGIN, np.uint8)
    start = MARGIN - (block.ctypes.data + MARGIN) % memory.ALIGNMENT
    poison(block.ctypes.data, start)
    poison(block.ctypes.data + start + size, len(block) - start - size)
    return block[start : start + size]


library.FOLDER = LIBRARIES
memory.reserve = reserve
memory.WeightMemory.take = lambda self, size: torch.from_numpy(reserve(size))
recorder.Recording.empty = lambda self, *shape: memory.reserve_tensor(torch.float32, *shape)
