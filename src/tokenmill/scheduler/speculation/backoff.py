"""How many drafts are worth verifying: each has a chance of being accepted, and makes the step longer."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

from tokenmill.plan import StepCosts
from tokenmill.scheduler.speculation.drafter import Offer

MEMORY = 0.9  # the weight that earlier hits and misses keep at each verification
LEAST_CHANCE = 0.3  # of a first draft; below it, too little is gained to risk an error in the costs
SHORTEST_PAUSE, LONGEST_PAUSE = 4, 256  # offers between two probes

_Key = TypeVar("_Key", bound=Hashable)


class Acceptance:
    """The recent fate of one request's drafts of one kind.

    Drafts that are never verified can never redeem themselves. So after a pause one is passed off as certain, as a
    *probe*, and each probe that fails doubles the pause.
    """

    def __init__(self, odds: float) -> None:
        self._hits, self._misses = odds, 1.0
        self._num_offers = 0  # since the last that was taken up
        self._pause = SHORTEST_PAUSE

    def chances(self, offer: Offer) -> list[float]:
        """For each draft, that it and all before it are accepted. Each hit makes the next a little likelier."""
        chances, chance = [], 1.0
        for hits in range(offer.num_blind + offer.length):
            chance *= (self._hits + hits) / (self._hits + hits + self._misses)
            chances.append(chance)
        del chances[: offer.num_blind]
        self._num_offers += 1
        if self._is_probing:
            chances[0] = 1.0
        return chances if chances[0] >= LEAST_CHANCE else []

    def record(self, num_drafts: int, num_accepted: int) -> None:
        memory = MEMORY / 2 if self._is_probing and num_accepted else MEMORY
        self._hits = memory * self._hits + num_accepted
        self._misses = memory * self._misses + (num_accepted < num_drafts)
        if num_accepted:
            self._pause = SHORTEST_PAUSE
        elif self._is_probing:
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self._num_offers = 0

    @property
    def _is_probing(self) -> bool:
        return self._num_offers > self._pause


def best_lengths(
    chances: Mapping[_Key, Sequence[float]], num_tokens: int, room: int, costs: StepCosts
) -> dict[_Key, int]:
    """The number of drafts for each request that saves the most time, in a step of `num_tokens` with `room` for more.

    Drafts are tried likeliest first. An accepted one saves what one token of such a step costs.
    """
    ranked = [(chance, depth, key) for key, each in chances.items() for depth, chance in enumerate(each)]
    ranked.sort(key=lambda draft: -draft[0])
    worth = costs.of_step(num_tokens) / num_tokens
    num_at_depth: Counter[int] = Counter()  # the tokens in each step of a draft model
    saving, best_saving, best_count = -costs.verifying, 0.0, 0
    for count, (chance, depth, _) in enumerate(ranked[:room]):
        saving += chance * worth - costs.of_one_more(num_tokens + count)
        saving -= costs.draft_step * costs.of_one_more(num_at_depth[depth])
        num_at_depth[depth] += 1
        if saving > best_saving:
            best_saving, best_count = saving, count + 1
    return {key: depth + 1 for _, depth, key in ranked[:best_count]}
