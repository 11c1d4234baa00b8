"""A beam, as the scheduler sees it."""

from array import array
from copy import copy

from tokenmill.plan import NO_TOKEN, FinishReason, Job, TokenScore, Update
from tokenmill.scheduler.request import Request


class Beam(Request):
    """A request whose token stays pending after its step, until the search has chosen one. It is then *paused*."""

    num_unborn = 0  # the beams that its first step will add

    @property
    def max_drafts(self) -> int:
        return 0

    def num_uncomputed(self, latest_plan: int | None) -> int:
        return 0 if self.num_pending else super().num_uncomputed(latest_plan)

    def receive(self, token_id: int, scores: list[TokenScore] | None) -> Update:
        """The draw only shows whether the logits were sound."""
        assert self._first_admission is not None
        reason: FinishReason | None = "error" if token_id == NO_TOKEN else None
        return Update(self.job.id, [], reason, scores, self._prompt_scores, *self._first_admission)

    def twin(self, job: Job) -> "Beam":
        """Paused at the same tokens, with their hashes, and no blocks."""
        twin = copy(self)
        twin.job, twin.token_ids, twin._hashes = job, self.token_ids[:], self._hashes[:]
        twin.blocks, twin.num_computed, twin.num_published = array("i"), 0, 0
        return twin

    def resume(self, token_id: int) -> None:
        self.token_ids.append(token_id)
        self.num_pending = self.num_unborn = 0
