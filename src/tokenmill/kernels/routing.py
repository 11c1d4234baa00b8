"""Groups a step's tokens by their adapter. The host does it, since sorting on the device would need a wait."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.kernels.operands import Routing

_ALIGNMENT = 4  # words: Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes


class RoutingLayout:
    """Where a Routing lies in a run of int32 words. It depends only on the padded size, as a recorded step needs."""

    def __init__(self, tokens: int, num_slots: int) -> None:
        self._tokens = tokens
        self._tile = 16 if tokens <= 512 else 64
        self._tiles = min(
            tokens, tokens // self._tile + num_slots + 1
        )  # each slot, and no slot, may leave one part full
        self._tile_slots_start = tokens + -tokens % _ALIGNMENT
        self._tile_tokens_start = self._tile_slots_start + self._tiles + -self._tiles % _ALIGNMENT
        self.num_words = self._tile_tokens_start + self._tiles * self._tile

    def write(self, words: NDArray[np.int32], token_slots: NDArray[np.integer]) -> None:
        """`token_slots` has a slot, or -1, for each token that is not padding."""
        words[: self.num_words] = -1
        words[: len(token_slots)] = token_slots
        by_slot = np.argsort(token_slots, kind="stable")
        slots, starts, counts = np.unique(token_slots[by_slot], return_index=True, return_counts=True)
        num_tiles = -(-counts // self._tile)
        words[self._tile_slots_start :][: num_tiles.sum()] = slots.repeat(num_tiles)
        shifts = (num_tiles.cumsum() - num_tiles) * self._tile - starts
        words[self._tile_tokens_start + np.arange(len(by_slot)) + shifts.repeat(counts)] = by_slot

    def view(self, words: Tensor) -> Routing:
        return Routing(
            words[: self._tokens],
            words[self._tile_slots_start :][: self._tiles],
            words[self._tile_tokens_start : self.num_words].view(self._tiles, self._tile),
        )
