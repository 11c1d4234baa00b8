"""Drafts by the model's own multi-token head."""

from array import array
from collections.abc import Mapping
from dataclasses import replace

from tokenmill.plan import Chunk, Ints, Job, Limits, Plan, pending_token
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.speculation.drafter import Drafter, Offer, for_drafting

ODDS = 4.0  # the head was trained with its model


class HeadDrafter(Drafter):
    """The head's cache has the model's block numbers. Its keys at a position come from the model's hidden state there
    and the token after it. Hidden states last only a step, so the head reads every step, with drafts or without.

    Where the step draws that next token, the head reads the draw. Up to the first rejected draft that is the right
    token, and what lies beyond is computed again. So the head's cache is valid wherever the model's is, and, given
    `Limits.lookahead`, in every block of the prefix cache.
    """

    def __init__(self, limits: Limits) -> None:
        assert limits.windows == (None,)
        self._block_size, self._max_draws = limits.block_size, limits.max_draws
        self._jobs: dict[Request, Job] = {}
        # For those that draw in the latest plan: what to add to a token's position to get the number of its draw.
        self._draw_offsets: dict[Request, int] = {}

    def offer(self, request: Request, most: int) -> Offer | None:
        """The device has the state that drew a token only until its next step."""
        return Offer(most, ODDS) if request in self._draw_offsets else None

    def draft(self, orders: Mapping[Request, tuple[Chunk, int]]) -> tuple[dict[Request, Ints], list[Plan]]:
        """Every token of these steps is pending, even one that the host knows, so as to name its state too."""
        drafts = {request: array("i") for request in orders}
        steps, draw = [], self._max_draws
        for depth in range(max(length for _, length in orders.values())):
            chunks = []
            for request, (target, length) in orders.items():
                if depth < length:
                    chunks.append(self._chunk(request, target, drafts[request]))
                    drafts[request].append(pending_token(draw))
                    draw += 1
            steps.append(Plan(chunks, len(chunks)))
        return drafts, steps

    def completed(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        next_ids, draw, self._draw_offsets = array("i"), 0, {}
        for chunk in plan.chunks:
            request, last = requests[chunk.job.id], chunk.end - chunk.num_drafts
            next_ids += request.token_ids[chunk.start + 1 : last + (not chunk.samples)]
            if chunk.samples:
                self._draw_offsets[request] = draw - last
                next_ids.extend(map(pending_token, range(draw, draw + chunk.num_drafts + 1)))
                draw += chunk.num_drafts + 1
        return replace(plan, next_ids=next_ids)

    def forget(self, request: Request) -> None:
        self._jobs.pop(request, None)
        self._draw_offsets.pop(request, None)

    def _chunk(self, request: Request, target: Chunk, drafts: Ints) -> Chunk:
        """The one that draws the draft after these. It is at the position of its state, just before its token's."""
        if request not in self._jobs:
            self._jobs[request] = for_drafting(request.job)
        start = target.start + len(drafts) - 1
        token_ids = drafts[-1:] or array("i", [pending_token(target.start + self._draw_offsets[request])])
        blocks = request.blocks[: start // self._block_size + 1]
        history = None if target.history is None else target.history + drafts
        return Chunk(self._jobs[request], start, token_ids, blocks, True, True, history)
