"""Tables for a model with recurrent layers, whose requests hold a *state slot* beside their pages.

A state cannot be cut short as a list of keys can. So a request can go on from a cached prefix only where an earlier one
left a *snapshot*: the state after a block, in a slot of its own, found by that block's hash. A step can leave a state
after any token and start from any slot, so nothing is copied unless a beam forks.
"""

from dataclasses import dataclass, field

from tokenmill.plan import NO_STATE, Chunk, Copies, Limits, StateUse
from tokenmill.scheduler.block_pool import BlockPool
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.tables import BlockTables, Hit
from tokenmill.scheduler.windows import WindowTables

SLOTS_PER_REQUEST = 3  # to be at ease: its own, a snapshot of its prompt, and one of its reply
PROMPT_TAIL = 8  # tokens that open the reply, such as a tag for thinking, which the next turn's prompt may not repeat
SPACING = 4096  # tokens between the snapshots within a long prompt


@dataclass(slots=True)
class _Track:
    """The slots that a running request holds. A *depth* is a number of blocks from its first."""

    own: int  # only it reads and writes this one
    source: int  # where its next chunk starts: its own slot, NO_STATE, or a snapshot
    marks: list[int]  # the depths in its prompt that are still to get snapshots, ascending
    in_place: StateUse | None = None  # kept for the commonest chunk
    unpublished: list[tuple[int, int]] = field(default_factory=list)  # the depth and slot of each new snapshot
    read: list[int] = field(default_factory=list)  # a snapshot that the latest plan reads, and so may not write
    spares: list[int] = field(default_factory=list)  # one for each draft
    reply_depth: int = 0  # of the one snapshot that follows its reply


class StateTables(BlockTables):
    """Snapshots are taken where a later request is likely to go on: near a prompt's end, at a reply's last block,
    where a prompt parts from the cached blocks, and now and then within a long one. None is ever needed, so
    none is taken while every slot is held.

    A step cannot read a slot that it writes, so a snapshot is published only as the next plan begins.
    """

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.slots = BlockPool(limits.num_state_slots)
        self._takes_snapshots = limits.prefix_caching
        self._tracks: dict[Request, _Track] = {}
        self._unsettled: dict[Request, None] = {}  # in order, those with snapshots that are unpublished or being read
        self._coming: set[bytes] = set()  # the hashes of the prompts' snapshots that the plan being made writes

    @property
    def usage(self) -> float:
        return max(super().usage, self.slots.usage)

    def begin_plan(self) -> None:
        self._coming.clear()
        for request in list(self._unsettled):
            self._settle(request)

    def find(self, request: Request, most: int) -> Hit:
        """The longest that both the pages and a snapshot accept."""
        hit, hashes = super().find(request, most), request.block_hashes(most, self._block_size)
        num_shared = hit.num_blocks
        while hit.num_blocks and not self._has_snapshot(hashes[hit.num_blocks - 1]):
            depths = range(hit.num_blocks - 1, 0, -1)
            hit = super().find(request, next((each for each in depths if self._has_snapshot(hashes[each - 1])), 0))
        is_early = hit.num_blocks > 0 and hashes[hit.num_blocks - 1] in self._coming
        return Hit(hit.num_blocks, hit.pages, num_shared, is_early)

    def open(self, request: Request, hit: Hit, end: int) -> bool:
        snapshot = self.slots.find([self._hash(request, hit.num_blocks)] if hit.num_blocks else [])
        if not self.slots.has_room(1, snapshot) or not super().open(request, hit, end):
            return False
        own = self.slots.hold(1, snapshot)[-1]
        self._tracks[request] = _Track(own, snapshot[0] if snapshot else NO_STATE, self._marks(request, hit))
        return True

    def fork(self, parent: Request, twin: Request, copies: Copies) -> bool:
        if not self.slots.has_room(1) or not super().fork(parent, twin, copies):
            return False
        (own,) = self.slots.hold(1, ())
        copies.state_slots.append((self._tracks[parent].source, own))
        self._tracks[twin] = _Track(own, own, [], StateUse(own, own))
        return True

    def next_chunk(self, request: Request, count: int, block_size: int) -> Chunk:  # type: ignore[override]
        track, end = self._tracks[request], request.num_computed + count
        if track.in_place and end % block_size >= count:  # it completes no block
            return request.next_chunk(count, block_size, track.in_place)
        source = track.source
        if source not in (track.own, NO_STATE):
            track.read.append(source)
            self._unsettled[request] = None
        writes = {depth * block_size: slot for depth, slot in self._take_snapshots(request, end)}
        last = track.source = writes.pop(end, track.own)
        track.in_place = StateUse(last, last) if last == track.own else None
        if last != track.own:
            self.slots.hold(0, [last])
        earlier = tuple((stop - 1 - request.num_computed, slot) for stop, slot in writes.items())
        return request.next_chunk(count, block_size, StateUse(source, last, earlier))

    def reserve(self, request: Request, num_drafts: int) -> bool:
        if not self.slots.has_room(num_drafts) or not super().reserve(request, num_drafts):
            return False
        self._tracks[request].spares = self.slots.hold(num_drafts, ())
        return True

    def with_drafts(self, request: Request, chunk: Chunk, num_drafts: int) -> StateUse:
        """The state after each token has a slot, so rejecting a draft is choosing an earlier one."""
        assert chunk.states is not None
        track = self._tracks[request]
        if track.source != track.own:  # the snapshot that the chunk was to end in is now `accept`'s to keep
            self.slots.release([track.source, track.unpublished.pop()[1]])
            track.source = track.own
        self.slots.release(track.spares[num_drafts:])
        del track.spares[num_drafts:]
        return StateUse(chunk.states.read, track.own, tuple(enumerate(track.spares)))

    def accept(self, request: Request, num_accepted: int) -> None:
        track = self._tracks[request]
        slots, track.spares = [*track.spares, track.own], []
        track.own = track.source = slots.pop(num_accepted)
        depth, beyond = divmod(request.num_computed + num_accepted, self._block_size)
        if beyond <= num_accepted and self._follows_replies():
            if beyond:
                snapshot = slots.pop(num_accepted - beyond)
            else:
                (snapshot,), track.own = self.slots.hold(0, [track.source]), slots.pop()
            track.unpublished.append((depth, snapshot))
            self._unsettled[request] = None
        track.in_place = StateUse(track.own, track.own) if track.source == track.own else None
        self.slots.release(slots)

    def trim(self, request: Request) -> None:
        super().trim(request)
        track = self._tracks[request]
        self.slots.release(track.spares)
        track.spares = []

    def withdraw(self, request: Request) -> None:
        super().withdraw(request)
        track, depth = self._tracks[request], min(request.num_computed, request.num_hashable) // self._block_size
        self.slots.release([slot for _, slot in track.unpublished])
        track.unpublished = []
        for block_hash in request.block_hashes(depth, self._block_size):
            self.slots.withdraw(self.slots.find([block_hash]))

    def withdraw_all(self) -> None:
        super().withdraw_all()
        self.slots.withdraw_all()

    def close(self, request: Request) -> None:
        super().close(request)
        self._settle(request)
        self._unsettled.pop(request, None)
        track = self._tracks.pop(request)
        source = [] if track.source in (track.own, NO_STATE) else [track.source]
        self.slots.release([track.own, *source, *track.spares, *(slot for _, slot in track.unpublished)])

    def _hash(self, request: Request, depth: int) -> bytes:
        return request.block_hashes(depth, self._block_size)[depth - 1]

    def _has_snapshot(self, block_hash: bytes) -> bool:
        return block_hash in self._coming or bool(self.slots.find([block_hash]))

    def _marks(self, request: Request, hit: Hit) -> list[int]:
        """A hit never covers a prompt's last token."""
        if not self._takes_snapshots:
            return []
        size, length = self._block_size, len(request.job.prompt_token_ids)
        ends = [length - 1, length - PROMPT_TAIL, *range(SPACING, length, SPACING)]
        depths = {hit.num_shared_blocks, *(end // size for end in ends)}
        return sorted(depth for depth in depths if hit.num_blocks < depth and depth * size < length)

    def _follows_replies(self) -> bool:
        """In a crowd, the replies' snapshots would push out those of the prompts, which save more."""
        return self._takes_snapshots and SLOTS_PER_REQUEST * len(self._tracks) <= self.slots.num_blocks

    def _take_snapshots(self, request: Request, end: int) -> list[tuple[int, int]]:
        """The depth and slot of each, for the chunk that is to end there."""
        track, last = self._tracks[request], end // self._block_size
        depths: list[int] = []
        while track.marks and track.marks[0] <= last:
            block_hash = self._hash(request, depth := track.marks.pop(0))
            if not self._has_snapshot(block_hash) and self.slots.has_room(len(depths) + 1):
                self._coming.add(block_hash)
                depths.append(depth)
        is_new = last * self._block_size > request.num_computed
        is_wanted = is_new and self._is_in_reply(request, last) and self._follows_replies()
        if is_wanted and self.slots.has_room(len(depths) + 1):
            depths.append(last)
        taken = list(zip(depths, self.slots.hold(len(depths), ()), strict=True))
        if taken:
            track.unpublished += taken
            self._unsettled[request] = None
        return taken

    def _is_in_reply(self, request: Request, depth: int) -> bool:
        return depth * self._block_size >= len(request.job.prompt_token_ids)

    def _settle(self, request: Request) -> None:
        """No plan that is still being made may have a chunk of it. A block with a pending token has no hash yet."""
        track = self._tracks[request]
        self.slots.release(track.read)
        track.read = []
        while track.unpublished and track.unpublished[0][0] * self._block_size <= request.num_hashable:
            depth, slot = track.unpublished.pop(0)
            if self._is_in_reply(request, depth):
                if track.reply_depth:
                    self.slots.withdraw(self.slots.find([self._hash(request, track.reply_depth)]))
                track.reply_depth = depth
            self.slots.publish(slot, self._hash(request, depth))
            self.slots.release([slot])
        if not track.unpublished:
            self._unsettled.pop(request, None)


class WindowStateTables(StateTables, WindowTables):
    """For a model that has windows too."""
