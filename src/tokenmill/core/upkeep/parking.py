"""Gives the memory of tensors back to the system for a while. The tensors and all their views stay the same objects."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from tokenmill.weights.pages import discard_pages


class Parking:
    """No kernel may touch a tensor between `release` and `restore`, and a recording made before is void."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each storage that has been emptied, with its size, and with its bytes if they are wanted again.
        self._emptied: dict[UntypedStorage, tuple[int, Tensor | None]] = {}

    def release(self, tensors: Iterable[Tensor], *, keep: bool) -> None:
        """With `keep`, the values go to the host's memory, unless they are there already."""
        for storage in {tensor.untyped_storage() for tensor in tensors}:
            if storage in self._emptied:
                size, saved = self._emptied[storage]
                self._emptied[storage] = size, saved if keep else None
            elif keep and self._is_host:
                continue
            elif storage.resizable() and storage.device.type == self._device.type:
                self._emptied[storage] = storage.nbytes(), _bytes_of(storage).to("cpu", copy=True) if keep else None
                storage.resize_(0)
            elif self._is_host:  # one of the C kernels' own mappings
                discard_pages(range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()))

    def restore(self) -> None:
        """If memory runs out, all is as it was."""
        try:
            for storage, (size, _) in self._emptied.items():
                storage.resize_(size)
        except BaseException:
            for storage in self._emptied:
                storage.resize_(0)
            raise
        for storage, (_, saved) in self._emptied.items():
            if saved is not None:
                _bytes_of(storage).copy_(saved)
        self._emptied = {}

    @property
    def _is_host(self) -> bool:
        return self._device.type == "cpu"


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
