"""What a way of drafting must supply."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tokenmill.plan import Chunk, Ints, Job, Plan
from tokenmill.scheduler.request import Request


class Offer(NamedTuple):
    """What a drafter could do for a request, before any work on the device."""

    length: int  # at least 1
    # How many hits it expects for each miss, until it knows better. Acceptance is kept for each value of this.
    odds: float
    num_blind: int = 0  # tokens before the drafts that it has also had to guess, and that must be right too


class Drafter(ABC):
    """It is asked about a request whose chunk is its last token alone. The drafts are to follow that token."""

    @abstractmethod
    def offer(self, request: Request, most: int) -> Offer | None:
        """Called at every step, so it must be quick."""

    @abstractmethod
    def draft(self, orders: Mapping[Request, tuple[Chunk, int]]) -> tuple[dict[Request, Ints], list[Plan]]:
        """Takes up some of this step's offers, each to a length for which the request has blocks.

        Returns the drafts, and the plan's `draft_steps`, whose draws they may name. It may leave a request out.
        """

    def completed(self, plan: Plan, requests: Mapping[int, Request]) -> Plan:
        """Sees every plan last, with drafts or without, and may add what its side of the device needs."""
        return plan

    def verified(self, request: Request) -> None:  # noqa: B027
        """The request has taken in the accepted drafts."""

    @abstractmethod
    def forget(self, request: Request) -> None:
        """The request has given up its blocks."""


def for_drafting(job: Job) -> Job:
    """Without the logprobs; with the same seed, so that a draft has the noise of the draw that verifies it."""
    return replace(job, sampling=replace(job.sampling, logprobs=None))
