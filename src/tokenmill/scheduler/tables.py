"""Each running request's block table: which pages it holds, and which of them the prefix cache knows."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill.plan import Chunk, Copies, Limits, StateUse
from tokenmill.scheduler.block_pool import BlockPool
from tokenmill.scheduler.request import Request


class Hit(NamedTuple):
    """What the prefix cache has for a request."""

    num_blocks: int  # from its first, that need not be computed
    pages: list[int]  # all that it must hold to go on from there
    # With recurrent layers:
    num_shared_blocks: int = 0  # that the pages alone would accept
    is_early: bool = False  # the plan being made writes its snapshot, so only the next can read it


class BlockTables:
    """For a model whose layers are one group that keeps every token. A page is then a whole block."""

    next_chunk = staticmethod(Request.next_chunk)

    def __init__(self, limits: Limits) -> None:
        self.pool = BlockPool(limits.num_pages)
        self._block_size = limits.block_size

    @property
    def usage(self) -> float:
        return self.pool.usage

    def begin_plan(self) -> None:
        """The last plan is complete, drafts and all."""

    def find(self, request: Request, most: int) -> Hit:
        """The longest, of at most `most` blocks."""
        pages = self.pool.find(request.block_hashes(most, self._block_size)[:most])
        return Hit(len(pages), pages)

    def cut(self, request: Request, num_tokens: int) -> int:
        """How many of these tokens one chunk may have, so that the request would fit if it were alone."""
        return num_tokens

    def open(self, request: Request, hit: Hit, end: int) -> bool:
        """Gives it a table for a chunk from the hit to `end`, or nothing if too few pages are free.

        There is room for every known token, not only this chunk's: half a prompt would only be preempted again.
        """
        pages = self.pool.acquire(self._num_blocks(len(request.token_ids)) - hit.num_blocks, hit.pages)
        if pages is None:
            return False
        request.blocks, request.room = array("i", pages), len(pages) * self._block_size
        return True

    def fork(self, parent: Request, twin: Request, copies: Copies) -> bool:
        """Gives `twin` the parent's full blocks and a copy of any other, or nothing if too few pages are free."""
        entries, table = self._held_entries(parent), parent.blocks
        num_shared = bisect_left(entries, parent.num_computed // self._block_size * parent.table_width)
        pages = self.pool.acquire(len(entries) - num_shared, [table[entry] for entry in entries[:num_shared]])
        if pages is None:
            return False
        twin.blocks, twin.room = table[:], parent.room
        for entry, page in zip(entries[num_shared:], pages[num_shared:], strict=True):
            copies.pages.append((table[entry], page))
            twin.blocks[entry] = page
        return True

    def slide(self, request: Request) -> None:
        """Gives up the pages that its next chunk cannot see. The plan being made must not have a chunk of it yet."""

    def extend(self, request: Request, end: int) -> bool:
        """Makes room for its tokens before `end`, or none if too few pages are free."""
        pages = self.pool.acquire(self._num_blocks(end) - len(request.blocks))
        if pages is None:
            return False
        request.blocks.extend(pages)
        request.room = len(request.blocks) * self._block_size
        return True

    def reserve(self, request: Request, num_drafts: int) -> bool:
        """Makes room for drafts after the chunk that it has in the plan being made, or none."""
        return self.extend(request, request.num_computed + num_drafts)

    def with_drafts(self, request: Request, chunk: Chunk, num_drafts: int) -> StateUse | None:
        """The state slots of that chunk, now that it is to have so many."""
        return None

    def accept(self, request: Request, num_accepted: int) -> None:
        """Before those drafts count as computed."""

    def trim(self, request: Request) -> None:
        """Gives up the pages after its computed tokens."""
        count = self._num_blocks(request.num_computed)
        self.pool.release(request.blocks[count:])
        del request.blocks[count:]
        request.room = count * self._block_size

    def publish(self, request: Request, indices: range) -> None:
        """Makes these full blocks findable."""
        hashes = request.block_hashes(indices.stop, self._block_size)
        for index in indices:
            self.pool.publish(request.blocks[index], hashes[index])

    def withdraw(self, request: Request) -> None:
        """Makes all that it has read or written unfindable."""
        self.pool.withdraw(request.blocks)

    def withdraw_all(self) -> None:
        self.pool.withdraw_all()

    def close(self, request: Request) -> None:
        self.pool.release(request.blocks)
        del request.blocks[:]

    def _held_entries(self, request: Request) -> Sequence[int]:
        """The places in its table whose pages it holds, ascending."""
        return range(len(request.blocks))

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)
