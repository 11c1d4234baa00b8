"""A job's progress."""

import time
from array import array
from bisect import bisect_left
from hashlib import sha256
from operator import itemgetter

from tokenmill.plan import NO_TOKEN, Chunk, FinishReason, Job, StateUse, TokenScore, Update, pending_token


class Request:
    """Tokens are *known* once the host has them, *pending* while the step that draws them is in flight, and *computed*
    once a planned step stores their keys and values. Scheduling closes the gap between the tokens and the computed.
    """

    def __init__(self, job: Job, arrival: int, switch_length: int | None = None, lookahead: int = 0) -> None:
        self.job = job
        self.rank = (job.priority, arrival)  # the lowest is served first and preempted last
        self.token_ids = array("i", array("I", job.prompt_token_ids).tobytes())  # the known ones; "I" converts faster
        self.num_pending = 0
        self.num_computed = 0
        self.blocks = array("i")  # its table, as [blocks, table_width]; empty unless it is running
        self.table_width = 1
        self.room = 0  # a chunk that ends here or before needs no change to the table
        self.is_long = False
        self.num_published = 0  # of its blocks, those already offered to the prefix cache
        self.last_draw = (0, 0)  # (plan number, draw) of its latest pending token

        self._num_prompt = len(job.prompt_token_ids)
        self._max_length = self._num_prompt + job.max_tokens
        self._switch_length = switch_length
        self._lookahead = lookahead
        # Nothing follows a token that brings it to this length: it ends there, or must first turn long.
        self._halt_length = min(self._max_length, switch_length + 1) if switch_length else self._max_length
        self._hashes: list[bytes] = []
        self._just_admitted = False
        self._first_admission: tuple[int, float] | None = None  # its cached tokens, and the time
        wants_scores = job.sampling.prompt_logprobs is not None
        self._unscored = range(self._num_prompt - 1 if wants_scores else 0)  # positions whose logits are still needed
        self._prompt_scores: list[TokenScore] | None = [] if wants_scores else None

    def __lt__(self, other: "Request") -> bool:
        return self.rank < other.rank

    @property
    def has_begun(self) -> bool:
        return self._first_admission is not None

    @property
    def num_hashable(self) -> int:
        """A block that ends here or before has a hash, which also covers the tokens of `Limits.lookahead`."""
        return len(self.token_ids) - self._lookahead

    @property
    def num_undrawn(self) -> int:
        """How many more tokens it may draw, beyond the pending ones."""
        return self._max_length - len(self.token_ids) - self.num_pending

    @property
    def max_drafts(self) -> int:
        """How many may follow its pending tokens."""
        return self._halt_length - len(self.token_ids) - self.num_pending

    @property
    def must_turn_long(self) -> bool:
        """Whether it has outgrown LongRoPE's short factors, and with them all that it has computed."""
        return self._switch_length is not None and len(self.token_ids) > self._switch_length and not self.is_long

    def turn_long(self) -> None:
        """While it holds no blocks."""
        self.is_long, self._halt_length, self._hashes = True, self._max_length, []

    def num_uncomputed(self, latest_plan: int | None) -> int:
        """How many tokens the next plan could compute. `latest_plan` is None where its draws cannot be looked up."""
        length = len(self.token_ids) + self.num_pending
        # The device remembers only the latest plan's draws.
        if self.num_pending and (self.num_pending > 1 or self.last_draw[0] != latest_plan):
            return 0
        return 0 if length == self._halt_length else length - self.num_computed

    def num_reusable(self) -> int:
        """How many tokens may come from the cache, which holds no logits: not the last, nor any to be scored."""
        return self._unscored.start if self._unscored else len(self.token_ids) - 1

    def block_hashes(self, count: int, block_size: int) -> list[bytes]:
        """At least `count` hashes. Each covers its block's tokens and, through its parent, all before them.

        An image's tokens are all alike, so its digest joins the block in which it begins.
        """
        hashes = self._hashes
        for start in range(len(hashes) * block_size, count * block_size, block_size):
            parent = hashes[-1] if hashes else self._root_hash()
            content = self.token_ids[start : start + block_size + self._lookahead].tobytes()
            if images := self.job.images:
                first, last = (bisect_left(images, at, key=itemgetter(0)) for at in (start, start + block_size))
                content += b"".join([b"%d:%b" % (at, image.digest) for at, image in images[first:last]])
            hashes.append(sha256(parent + content).digest())
        return hashes

    def with_whole_images(self, start: int, count: int) -> int:
        """How many of these tokens make a chunk that ends within no image. It may be none."""
        for first, image in self.job.images:
            if first < start + count < first + image.num_tokens:
                return max(first - start, 0)
        return count

    def _root_hash(self) -> bytes:
        """Keys and values depend on the adapter's weights, whatever its name or path, and on LongRoPE's factors."""
        origin = b"base" if self.job.adapter is None else b"adapter" + self.job.adapter
        return sha256((b"long" if self.is_long else b"") + origin + self.job.cache_salt).digest()

    def admit(self, num_cached_blocks: int, block_size: int) -> None:
        self.num_published = num_cached_blocks
        self.num_computed = num_cached_blocks * block_size
        self._just_admitted = True
        if self._first_admission is None:
            self._first_admission = (self.num_computed, time.time())

    def next_chunk(self, count: int, block_size: int, states: StateUse | None = None) -> Chunk:
        """Counts the next `count` tokens as computed. Its blocks must have room for them."""
        start, known = self.num_computed, self.token_ids
        end = self.num_computed = start + count
        token_ids = array("i", [pending_token(self.last_draw[1])]) if self.num_pending else known[start:end]
        samples = end >= len(known)
        history = None
        if samples and self.job.sampling.edits is not None:
            history = known + token_ids if self.num_pending else known[:]
        scored = self._unscored
        if scored:
            scored = range(scored.start, min(end, scored.stop))
            self._unscored = self._unscored[len(scored) :]
        decoding = count == 1 and not self._just_admitted
        self._just_admitted = False
        blocks = self.blocks[: -(-end // block_size) * self.table_width]
        return Chunk(self.job, start, token_ids, blocks, decoding, samples, history, scored, 0, self.is_long, states)

    def add_prompt_scores(self, scores: list[TokenScore]) -> None:
        assert self._prompt_scores is not None
        self._prompt_scores += scores

    def receive(self, token_id: int, scores: list[TokenScore] | None) -> Update:
        """Makes its oldest pending token known."""
        job = self.job
        self.num_pending -= 1
        if token_id == NO_TOKEN:
            return Update(job.id, [], "error")
        self.token_ids.append(token_id)
        length = len(self.token_ids)
        reason: FinishReason | None = None
        if token_id in job.stop_token_ids:
            reason = "stop"
        elif length == self._max_length:
            reason = "length"
        if length > self._num_prompt + 1:
            return Update(job.id, [token_id], reason, scores)
        assert self._first_admission is not None
        return Update(job.id, [token_id], reason, scores, self._prompt_scores, *self._first_admission)
