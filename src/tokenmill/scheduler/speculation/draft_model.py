"""Drafts by a smaller model, whose steps run on the device just before the step that verifies them."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass

from tokenmill.plan import Chunk, Ints, Job, Limits, Plan, Speculation, pending_token
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.speculation.drafter import Drafter, Offer, for_drafting

ODDS = 4.0  # a draft model is chosen for agreeing with its target


@dataclass(slots=True)
class _Progress:
    job: Job
    num_computed: int = 0  # by the draft model


class ModelDrafter(Drafter):
    """The draft model has a cache of its own with the same block numbers, so a request's one block table serves both.
    Whatever its own windows, it uses the first group's pages, which hold every token.

    It computes nothing for a request until drafts are wanted, and then catches up. So a block from the prefix cache
    may or may not be filled on the draft's side, and that is noted here, by the block's hash.
    """

    def __init__(self, limits: Limits, speculation: Speculation) -> None:
        assert limits.windows[0] is None
        self._limits, self._width = limits, limits.num_groups
        self._context = speculation.draft_context
        self._costs = speculation.costs
        self._progress: dict[Request, _Progress] = {}
        self._hash_in_block: dict[int, bytes] = {}

    def offer(self, request: Request, most: int) -> Offer | None:
        if request not in self._progress:
            self._progress[request] = _Progress(for_drafting(request.job))
        length = min(most, self._context - request.num_computed + 1)
        if length < 1:
            return None
        # Drafts save at best a step for each token that is left, which may not pay for reading a long prompt.
        catching_up = self._costs.draft_step * self._costs.of_step(request.num_computed - self._skip_filled(request))
        return Offer(length, ODDS) if catching_up <= request.num_undrawn else None

    def draft(self, orders: Mapping[Request, tuple[Chunk, int]]) -> tuple[dict[Request, Ints], list[Plan]]:
        chunks, budget = {}, self._limits.max_num_batched_tokens
        for request in sorted(orders, key=lambda request: request.num_computed - self._progress[request].num_computed):
            if budget:
                chunks[request] = self._catch_up(request, orders[request][0], budget)
                budget -= len(chunks[request].token_ids)
        chunks = dict(sorted(chunks.items(), key=lambda item: not item[1].decoding))

        drafts = {request: array("i") for request, chunk in chunks.items() if chunk.samples}
        steps, draw = [], self._limits.max_draws
        while chunks:
            steps.append(Plan(list(chunks.values()), sum(len(chunk.token_ids) for chunk in chunks.values())))
            drawing, chunks = [item for item in chunks.items() if item[1].samples], {}
            for request, chunk in drawing:
                drafts[request].append(pending_token(draw))
                draw += 1
                if len(drafts[request]) < orders[request][1]:
                    chunks[request] = self._follow(request, chunk, drafts[request][-1:])
        return drafts, steps

    def verified(self, request: Request) -> None:
        progress = self._progress[request]
        progress.num_computed = min(progress.num_computed, request.num_computed)
        self._note_filled(request, progress.num_computed)

    def forget(self, request: Request) -> None:
        self._progress.pop(request, None)

    def _catch_up(self, request: Request, target: Chunk, budget: int) -> Chunk:
        """Towards the end of the target's chunk, and if the budget reaches that far it draws the first draft."""
        was_computed = self._progress[request].num_computed
        start = self._skip_filled(request)
        token_ids = (request.token_ids[start : target.start] + target.token_ids)[:budget]
        samples = start + len(token_ids) == target.end
        # Blocks that it has skipped may be ones that this very step fills.
        decoding = len(token_ids) == 1 and start == was_computed
        chunk = self._chunk(request, start, token_ids, decoding, samples, target.history if samples else None)
        self._note_filled(request, chunk.end)
        return chunk

    def _follow(self, request: Request, last: Chunk, draft: Ints) -> Chunk:
        return self._chunk(request, last.end, draft, True, True, None if last.history is None else last.history + draft)

    def _chunk(
        self, request: Request, start: int, token_ids: Ints, decoding: bool, samples: bool, history: Ints | None
    ) -> Chunk:
        progress, block_size = self._progress[request], self._limits.block_size
        end = progress.num_computed = start + len(token_ids)
        blocks = request.blocks[: -(-end // block_size) * self._width : self._width]
        for block in blocks[start // block_size :]:
            self._hash_in_block.pop(block, None)
        return Chunk(progress.job, start, token_ids, blocks, decoding, samples, history, is_long=request.is_long)

    def _skip_filled(self, request: Request) -> int:
        """Passes over the blocks that hold the right tokens already, but never over the request's last token."""
        progress, block_size = self._progress[request], self._limits.block_size
        count = min(request.num_published, (request.num_computed - 1) // block_size)
        hashes = request.block_hashes(count, block_size)
        for index in range(progress.num_computed // block_size, count):
            if self._hash_in_block.get(request.blocks[index * self._width]) != hashes[index]:
                break
            progress.num_computed = (index + 1) * block_size
        return progress.num_computed

    def _note_filled(self, request: Request, num_computed: int) -> None:
        """Notes the blocks that these tokens fill, back to the last one that is noted."""
        block_size = self._limits.block_size
        count = min(request.num_published, num_computed // block_size)
        hashes = request.block_hashes(count, block_size)
        for index in reversed(range(count)):
            block = request.blocks[index * self._width]
            if self._hash_in_block.get(block) == hashes[index]:
                break
            self._hash_in_block[block] = hashes[index]
