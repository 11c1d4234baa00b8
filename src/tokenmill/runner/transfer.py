"""Copies between the host and the device that make neither wait for the other."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """A new tensor. torch's allocator keeps the pinned staging memory from reuse until the copy is done."""
    host = torch.from_numpy(np.array(values, dtype))
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def upload_into(buffer: Tensor, values: NDArray[Any]) -> None:
    """Fills its first rows. What follows them stays as it was."""
    host = torch.from_numpy(values)
    buffer[: len(host)].copy_(host.pin_memory() if buffer.is_cuda else host, non_blocking=True)


class Download:
    """The contents that some tensors have at this point of the device's queue."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    @property
    def is_done(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> list[list[Any]]:
        if self._done is not None:
            self._done.synchronize()
        return [copy.tolist() for copy in self._copies]
