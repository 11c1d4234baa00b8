"""Block tables for a model with windows, whose groups of layers each hold only the pages that they can see."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tokenmill.plan import Copies, Limits
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.tables import BlockTables, Hit


class _Kind(NamedTuple):
    """The groups that have one window, and so always hold the same blocks."""

    window: int | None
    groups: list[int]


class WindowTables(BlockTables):
    """A request's table has a row for each block and a column for each group. An *entry* is a place in it.

    Each kind holds one range of the rows, and the entries outside it are stale. A kind with a window takes its rows
    chunk by chunk and gives up those behind, which stay findable until they are evicted. That happens only as a
    chunk is planned, and goes by its first token, so no draft that is then rejected can have moved a window.

    A page is found by its block's hash and its group.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._limits, self._width = limits, limits.num_groups
        self._kinds = [
            _Kind(window, [group for group, each in enumerate(limits.windows) if each == window])
            for window in dict.fromkeys(limits.windows)
        ]
        self._suffixes = [b"%d" % group for group in range(self._width)]
        self._held: dict[Request, list[range]] = {}  # for each kind

    def find(self, request: Request, most: int) -> Hit:
        """A kind that lacks a row rules out every hit that could see that row, so the count falls until none does."""
        hashes, count = request.block_hashes(most, self._block_size), most
        unsure = self._kinds
        while count > (accepted := min(self._first_missing(kind, hashes, count) for kind in unsure)):
            # A kind with no window accepts every shorter hit too.
            count, unsure = accepted, [kind for kind in unsure if kind.window] or unsure
        return Hit(count, self.pool.find(self._keys(self._entries(self._seen_from(count)), hashes)))

    def cut(self, request: Request, num_tokens: int) -> int:
        pages_with = partial(self._limits.pages_for, len(request.token_ids))
        if num_tokens == 1 or pages_with(num_tokens) <= self.pool.num_blocks:
            return num_tokens
        return bisect_right(range(1, num_tokens), self.pool.num_blocks, key=pages_with)

    def open(self, request: Request, hit: Hit, end: int) -> bool:
        """The pages that its windows will take for later chunks must be free too, though it does not hold them yet."""
        limits, length = self._limits, len(request.token_ids)
        longest = self.cut(request, min(length - hit.num_blocks * self._block_size, limits.max_num_batched_tokens))
        if not self.pool.has_room(limits.pages_for(length, longest) - len(hit.pages), hit.pages):
            return False
        request.blocks, request.table_width = array("i"), self._width
        self._held[request] = self._seen_from(hit.num_blocks)
        self._enter(request, self._entries(self._held[request]), self.pool.hold(0, hit.pages), hit.num_blocks)
        return self.extend(request, end)

    def fork(self, parent: Request, twin: Request, copies: Copies) -> bool:
        if not super().fork(parent, twin, copies):
            return False
        self._held[twin] = self._held[parent][:]
        return True

    def slide(self, request: Request) -> None:
        held = self._held[request]
        firsts = [self._first_seen(kind, request.num_computed) for kind in self._kinds]
        self._give_up(request, [range(rows.start, first) for rows, first in zip(held, firsts, strict=True)])
        self._note(request, [range(first, rows.stop) for rows, first in zip(held, firsts, strict=True)])

    def extend(self, request: Request, end: int) -> bool:
        held, known = self._held[request], max(end, len(request.token_ids))
        stops = [self._num_blocks(end if kind.window else known) for kind in self._kinds]
        entries = self._entries([range(rows.stop, stop) for rows, stop in zip(held, stops, strict=True)])
        if (pages := self.pool.acquire(len(entries))) is None:
            return False
        self._enter(request, entries, pages, max(stops))
        self._note(request, [range(rows.start, stop) for rows, stop in zip(held, stops, strict=True)])
        return True

    def trim(self, request: Request) -> None:
        held, count = self._held[request], self._num_blocks(request.num_computed)
        self._give_up(request, [range(count, rows.stop) for rows in held])
        self._note(request, [range(rows.start, count) for rows in held])
        del request.blocks[count * self._width :]

    def publish(self, request: Request, indices: range) -> None:
        entries = self._entries([range(max(rows.start, indices.start), indices.stop) for rows in self._held[request]])
        keys = self._keys(entries, request.block_hashes(indices.stop, self._block_size))
        for entry, key in zip(entries, keys, strict=True):
            self.pool.publish(request.blocks[entry], key)

    def withdraw(self, request: Request) -> None:
        """By their keys, since it no longer holds the pages behind its windows."""
        hashes = request.block_hashes(request.num_published, self._block_size)
        for key in self._keys(range(request.num_published * self._width), hashes):
            self.pool.withdraw(self.pool.find([key]))

    def close(self, request: Request) -> None:
        self._give_up(request, self._held.pop(request))
        del request.blocks[:]

    def _held_entries(self, request: Request) -> Sequence[int]:
        return self._entries(self._held[request])

    def _first_seen(self, kind: _Kind, position: int) -> int:
        """The first row that a query at `position` sees."""
        return max(position - kind.window + 1, 0) // self._block_size if kind.window else 0

    def _seen_from(self, row: int) -> list[range]:
        """For each kind, the earlier rows that the first token of this row sees."""
        return [range(self._first_seen(kind, row * self._block_size), row) for kind in self._kinds]

    def _first_missing(self, kind: _Kind, hashes: list[bytes], count: int) -> int:
        """Of the rows that the kind needs for a hit of `count` blocks. It is `count` if all are cached."""
        rows = range(self._first_seen(kind, count * self._block_size), count)
        keys = (hashes[row] + self._suffixes[group] for row in rows for group in kind.groups)
        return rows.start + len(self.pool.find(keys)) // len(kind.groups)

    def _entries(self, rows_of_kinds: list[range]) -> list[int]:
        """In the table's order."""
        pairs = zip(self._kinds, rows_of_kinds, strict=True)
        return sorted([row * self._width + group for kind, rows in pairs for row in rows for group in kind.groups])

    def _keys(self, entries: Sequence[int], hashes: list[bytes]) -> list[bytes]:
        return [hashes[entry // self._width] + self._suffixes[entry % self._width] for entry in entries]

    def _enter(self, request: Request, entries: list[int], pages: list[int], num_rows: int) -> None:
        table = request.blocks
        table += array("i", [0]) * (num_rows * self._width - len(table))
        for entry, page in zip(entries, pages, strict=True):
            table[entry] = page

    def _give_up(self, request: Request, rows_of_kinds: list[range]) -> None:
        self.pool.release([request.blocks[entry] for entry in self._entries(rows_of_kinds)])

    def _note(self, request: Request, held: list[range]) -> None:
        """Its room ends with its rows, or where a window leaves a row behind."""
        self._held[request], size = held, self._block_size
        pairs = zip(self._kinds, held, strict=True)
        leaving = [(rows.start + 1) * size + kind.window - 1 for kind, rows in pairs if kind.window]
        request.room = min(leaving + [rows.stop * size for rows in held])
