"""Keeps packed matrices in the host's memory, for a card that is too small for all of them.

A step needs only some rows of a table or of a stack of experts, so kernels read those where they lie, across the bus.
Any other matrix is needed whole, and perhaps many times over, so its layer copies it to the card for each product.
"""

import mmap
from typing import Any, Literal

import torch
from torch import Tensor

from tokenmill.errors import CapacityError
from tokenmill.kernels.operands import Matrix

Use = Literal["table", "stack", "product"]  # from the cheapest to keep on the host, to the dearest
_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class Offload:
    """Chooses among matrices as they are loaded, in whatever order."""

    def __init__(self, wanted_bytes: int = 0, table_bytes: int = 0, stack_bytes: int = 0) -> None:
        """The last two are what this rank's tables and stacks are expected to take."""
        self._wanted_bytes = wanted_bytes
        self._to_come: dict[Use, int] = {"table": table_bytes, "stack": stack_bytes, "product": 0}
        self.moved_bytes = 0

    def offer(self, matrix: Matrix, use: Use) -> None:
        """May move its data, which stays the same object. Its scales and bias remain on the card."""
        uses, size = list(self._to_come), matrix.data.nbytes
        cheaper = sum(self._to_come[each] for each in uses[: uses.index(use)])
        self._to_come[use] = max(self._to_come[use] - size, 0)
        if size and self.moved_bytes + cheaper < self._wanted_bytes:
            torch.utils.swap_tensors(matrix.data, on_host(matrix.data, mapped=use != "product"))  # type: ignore[no-untyped-call]
            self.moved_bytes += size


def on_host(data: Tensor, *, mapped: bool) -> Tensor:
    """A copy in locked pages. If `mapped`, torch takes it for a tensor of the card."""
    pages = _LockedPages(-1, data.nbytes)
    pages.lock()
    copy = torch.frombuffer(pages, dtype=data.dtype).view(data.shape).copy_(data)
    return torch.as_tensor(_Mapping(pages), device=data.device).view(data.dtype).view(data.shape) if mapped else copy


class _LockedPages(mmap.mmap):
    """Not torch's pinned memory, which rounds every size up to a power of two and is never given back."""

    address = 0

    def lock(self) -> None:
        address, self._runtime = torch.frombuffer(self, dtype=torch.uint8).data_ptr(), torch.cuda.cudart()  # type: ignore[no-untyped-call]
        if int(self._runtime.cudaHostRegister(address, len(self), _PORTABLE_AND_MAPPED)):
            raise CapacityError("CUDA could not lock the host's memory for cpu_offload_gb; lower it, or free some.")
        self.address = address

    def __del__(self) -> None:
        if self.address:
            self._runtime.cudaHostUnregister(self.address)


class _Mapping:
    """Under unified addressing, a card sees locked pages at the host's own address."""

    def __init__(self, pages: _LockedPages) -> None:
        self._pages = pages  # the tensor keeps this object
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (len(pages),),
            "typestr": "|u1",
            "data": (pages.address, False),
            "version": 2,
        }
