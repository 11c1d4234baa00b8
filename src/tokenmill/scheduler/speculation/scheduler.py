"""Adds drafts to a finished plan, and keeps those that the model draws too.

A draw depends only on its logits, seed and position. So while a chunk's drafts equal its draws, each draw is the very
token that a step of its own would have given, greedy or not, and so is the first that differs.
"""

from collections import defaultdict
from dataclasses import replace

from tokenmill.plan import Chunk, DraftCounts, Ints, Limits, Load, Plan, Speculation, StepResult, TokenScore, Update
from tokenmill.scheduler.beams.scheduler import BeamScheduler
from tokenmill.scheduler.request import Request
from tokenmill.scheduler.speculation.backoff import Acceptance, best_lengths
from tokenmill.scheduler.speculation.draft_model import ModelDrafter
from tokenmill.scheduler.speculation.drafter import Drafter
from tokenmill.scheduler.speculation.multi_token import HeadDrafter
from tokenmill.scheduler.speculation.ngram import NgramDrafter


class SpeculativeScheduler(BeamScheduler):
    """Drafts take only the tokens and blocks that a plan has left over, and the blocks return before the next plan.

    A draft counts as computed only once it is accepted, so the prefix cache never hears of a rejected one. Nothing
    is planned while drafts are in flight: those who went on alone would make a second batch, which takes turns with
    the first for ever after.
    """

    def __init__(self, limits: Limits, counts: DraftCounts | None = None) -> None:
        """`counts` are those to go on from."""
        super().__init__(limits)
        assert limits.speculation is not None
        speculation = self._speculation = limits.speculation
        self._drafter = _new_drafter(limits, speculation)
        self._acceptances: defaultdict[Request, dict[float, Acceptance]] = defaultdict(dict)  # by the offer's odds
        self._verifying: dict[Request, Acceptance] = {}  # those with drafts in flight
        self._counts = counts or DraftCounts.zero(speculation.max_length)

    def load(self) -> Load:
        return super().load()._replace(drafts=self._counts)

    def reset_prefix_cache(self) -> bool:
        """What a draft model has in its blocks is forgotten too, since sleep loses it."""
        if is_reset := super().reset_prefix_cache():
            self._drafter = _new_drafter(self.limits, self._speculation)
        return is_reset

    def plan(self) -> Plan | None:
        plan = None if self._verifying else super().plan()
        return None if plan is None else self._drafter.completed(self._with_drafts(plan), self._requests)

    def _with_drafts(self, plan: Plan) -> Plan:
        if plan.num_tokens >= self._speculation.costs.cheap_tokens:
            return plan
        if self.limits.num_stages > 1 and len(plan.chunks) < len(self._running):
            return plan  # the others are to keep the pipeline full
        orders, acceptances = self._choose(plan)
        if not orders:
            return plan
        drafts, draft_steps = self._drafter.draft(orders)
        self._verifying = {request: acceptances[request] for request in drafts}
        for request in orders.keys() - drafts.keys():
            self._tables.trim(request)
        chunks = [self._extended(chunk, drafts.get(self._requests[chunk.job.id])) for chunk in plan.chunks]
        chunks.sort(key=lambda chunk: not chunk.decoding)
        count = sum(map(len, drafts.values()))
        return replace(
            plan, chunks=chunks, num_tokens=plan.num_tokens + count, num_drafts=count, draft_steps=draft_steps
        )

    def record(self, plan: Plan, result: StepResult) -> list[Update]:
        if not plan.num_drafts:
            return super().record(plan, result)
        verified, plain_draws, first = [], [], 0
        for chunk in plan.chunks:
            if chunk.num_drafts:
                verified.append((chunk, result.token_ids[first : first + chunk.num_drafts + 1]))
            elif chunk.samples:
                plain_draws.append(result.token_ids[first])
            first += chunk.samples + chunk.num_drafts
        plain = replace(plan, chunks=[chunk for chunk in plan.chunks if not chunk.num_drafts])
        updates = super().record(plain, replace(result, token_ids=plain_draws))
        for chunk, draws in verified:
            if (request := self._requests.get(chunk.job.id)) is not None:
                num_accepted = self._num_accepted(chunk, draws, result)
                self._verifying[request].record(chunk.num_drafts, num_accepted)
                self._counts = self._counts.with_run(chunk.num_drafts, num_accepted)
                updates += self._accept(request, draws[: num_accepted + 1], result.scores.get(chunk.job.id))
        self._verifying = {}
        return updates

    def _choose(self, plan: Plan) -> tuple[dict[Request, tuple[Chunk, int]], dict[Request, Acceptance]]:
        """The orders for the drafter, and the acceptance by which each was judged."""
        speculation, longest = self._speculation, self._speculation.length_at(len(self._running))
        chunks, acceptances, chances = {}, {}, {}
        for chunk in plan.chunks:
            request = self._requests[chunk.job.id]
            most = min(longest, request.max_drafts) if chunk.decoding and chunk.samples else 0
            if most and (offer := self._drafter.offer(request, most)):
                by_odds = self._acceptances[request]
                acceptances[request] = by_odds[offer.odds] = by_odds.get(offer.odds) or Acceptance(offer.odds)
                chunks[request], chances[request] = chunk, acceptances[request].chances(offer)
        if not chances:
            return {}, {}
        room = min(speculation.max_step_drafts, self.limits.max_num_batched_tokens - plan.num_tokens)
        lengths = best_lengths(chances, plan.num_tokens, room, speculation.costs)
        orders = {request: (chunks[request], self._reserve(request, length)) for request, length in lengths.items()}
        return {request: order for request, order in orders.items() if order[1]}, acceptances

    def _reserve(self, request: Request, length: int) -> int:
        """Takes free blocks for drafts, and returns how many of the drafts fit."""
        while length and not self._tables.reserve(request, length):
            length -= 1
        return length

    def _extended(self, chunk: Chunk, drafts: Ints | None) -> Chunk:
        if drafts is None:
            return chunk
        request = self._requests[chunk.job.id]
        return chunk._replace(
            token_ids=chunk.token_ids + drafts,
            blocks=request.blocks[:],
            decoding=False,
            history=None if chunk.history is None else chunk.history + drafts,
            num_drafts=len(drafts),
            states=self._tables.with_drafts(request, chunk, len(drafts)),
        )

    def _num_accepted(self, chunk: Chunk, draws: list[int], result: StepResult) -> int:
        for count, draft in enumerate(chunk.token_ids[1:]):
            if draft < 0:
                draft = result.draft_ids[-1 - draft - self.limits.max_draws]
            if draft != draws[count] or draft < 0:
                return count
        return chunk.num_drafts

    def _accept(self, request: Request, token_ids: list[int], scores: list[TokenScore] | None) -> list[Update]:
        """Takes in the accepted drafts and the draw after them, or as many of those as come before a stop."""
        self._tables.accept(request, len(token_ids) - 1)
        request.num_pending += len(token_ids) - 1
        request.num_computed += len(token_ids) - 1
        updates = []
        for index, token_id in enumerate(token_ids):
            updates.append(request.receive(token_id, scores and scores[index : index + 1]))
            if updates[-1].finish_reason is not None:
                self._finish(request, poisoned=updates[-1].finish_reason == "error")
                break
        else:
            self._tables.trim(request)
            self._publish(request)
            self._drafter.verified(request)
        return _joined(updates)

    def _release(self, request: Request, *, poisoned: bool = False) -> None:
        super()._release(request, poisoned=poisoned)
        self._drafter.forget(request)
        self._acceptances.pop(request, None)


def _new_drafter(limits: Limits, speculation: Speculation) -> Drafter:
    if speculation.ngram_sizes:
        return NgramDrafter(*speculation.ngram_sizes)
    return HeadDrafter(limits) if speculation.by_head else ModelDrafter(limits, speculation)


def _joined(updates: list[Update]) -> list[Update]:
    """A job's updates as one, except that an error has no tokens and so follows on its own."""
    if len(updates) == 1:
        return updates
    if updates[-1].finish_reason == "error":
        return [*_joined(updates[:-1]), updates[-1]]
    token_ids = [token_id for update in updates for token_id in update.token_ids]
    scores = [score for update in updates for score in update.scores or ()]
    return [updates[0]._replace(token_ids=token_ids, finish_reason=updates[-1].finish_reason, scores=scores or None)]
