"""torch's OpenMP threads spin for milliseconds after an operation, on the cores that the kernels need next."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def _own_threads_setter() -> Callable[[int], object]:
    """torch.set_num_threads would reach other threads' work too, and rebuilds a pool. Not every torch has OpenMP."""
    return getattr(ctypes.CDLL(None), "omp_set_num_threads", lambda count: None)


@contextmanager
def torch_on_this_thread() -> Iterator[None]:
    count, set_threads = torch.get_num_threads(), _own_threads_setter()
    try:
        set_threads(1)
        yield
    finally:
        set_threads(count)
