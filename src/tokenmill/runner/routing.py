"""Which adapter slot each token of a step uses."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from tokenmill.kernels.operands import Routing
from tokenmill.kernels.routing import RoutingLayout
from tokenmill.plan import Chunk
from tokenmill.runner.transfer import upload

routing_layout = lru_cache(maxsize=256)(RoutingLayout)


def slots_of(chunks: Sequence[Chunk], adapter_slots: Mapping[bytes, int]) -> NDArray[np.int32]:
    """One for each chunk; -1 is no adapter."""
    return np.array([-1 if (each := chunk.job.adapter) is None else adapter_slots[each] for chunk in chunks], np.int32)


def uniform_routing(slot: int, tokens: int, device: torch.device) -> Routing:
    """For tokens that all use one slot, outside the step's buffer."""
    layout = routing_layout(tokens, 1)
    words = np.empty(layout.num_words, np.int32)
    layout.write(words, np.full(tokens, slot))
    return layout.view(upload(words, np.int32, device))
