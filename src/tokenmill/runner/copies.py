"""Copies of pages and recurrent states, for requests that fork."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenmill.runner.transfer import upload

MAX_BYTES = 32 << 20  # in transit at once, since a step's estimated memory does not count them


def copy_rows(tensors: Sequence[Tensor], pairs: Sequence[tuple[int, int]]) -> None:
    """Queues a copy from each pair's first row to its second, in every tensor, as if one by one.

    No pair reads a row that an earlier one writes.
    """
    if not pairs or not tensors:
        return
    source_of: dict[int, int] = {}
    for source, target in pairs:  # a row may have changed hands, and then only its last copy counts
        source_of.pop(target, None)
        source_of[target] = source
    rows = upload([list(source_of.values()), list(source_of)], np.int64, tensors[0].device)
    at_once = max(1, MAX_BYTES // max(tensor[0].nbytes for tensor in tensors))
    for sources, targets in rows.split(at_once, dim=1):  # type: ignore[no-untyped-call]
        for tensor in tensors:
            plain = tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor  # indexing lacks FP8
            plain.index_copy_(0, targets, plain.index_select(0, sources))
