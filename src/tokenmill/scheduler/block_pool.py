"""The cache's blocks: who holds each, and which can be found again by their contents."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held by one or more requests, or free. A free block with a hash keeps its contents until it is needed.

    Only full blocks have hashes, and only they are shared, so nobody writes to a block that another request reads.
    Where layers are in several groups, these blocks are pages: see `Limits`. State slots have a pool too.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders: dict[int, int] = {}
        # Blocks are reused before new ones are touched: on a CPU, an untouched block takes no memory.
        self._num_touched = 0
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    @property
    def usage(self) -> float:
        return len(self._holders) / self.num_blocks

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest run of these hashes from the first."""
        blocks = []
        for block_hash in hashes:
            block = self._block_by_hash.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def has_room(self, count: int, cached: Sequence[int] = ()) -> bool:
        return count + sum(block not in self._holders for block in cached) <= self.num_free

    def acquire(self, count: int, cached: Sequence[int] = ()) -> list[int] | None:
        """Holds the `cached` blocks and `count` new ones, or nothing at all if too few are free."""
        return self.hold(count, cached) if self.has_room(count, cached) else None

    def hold(self, count: int, cached: Sequence[int]) -> list[int]:
        """The same, where there is known to be room."""
        for block in cached:
            self._evictable.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return [*cached, *(self._take_free_block() for _ in range(count))]

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a prefix outlives the tail that cannot be found without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._hash_by_block:
                    self._evictable[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Makes a held block findable, unless another already has the same contents."""
        if self._block_by_hash.setdefault(block_hash, block) == block:
            self._hash_by_block[block] = block_hash

    def withdraw(self, blocks: Iterable[int]) -> None:
        """Makes blocks unfindable. Their holders keep them."""
        for block in blocks:
            if block in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block)]
            if block in self._evictable:
                del self._evictable[block]
                self._blank.append(block)

    def withdraw_all(self) -> None:
        self.withdraw(list(self._hash_by_block))

    def _take_free_block(self) -> int:
        if not self._blank and self._num_touched < self.num_blocks:
            self._blank.append(self._num_touched)
            self._num_touched += 1
        elif not self._blank:
            self.withdraw([next(iter(self._evictable))])
        block = self._blank.pop()
        self._holders[block] = 1
        return block
