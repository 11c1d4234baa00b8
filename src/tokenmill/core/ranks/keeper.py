"""Stands in for the ranks' keepers."""

from tokenmill import upkeep
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.crew import Crew


class RankKeeper:
    def __init__(self, crew: Crew, timeout_seconds: float) -> None:
        self._crew, self._timeout_seconds = crew, timeout_seconds

    def obey(self, order: upkeep.Order) -> upkeep.Outcome:
        crew, remedy = self._crew, "if it needs longer, raise distributed_timeout_seconds"
        mailbox = crew.ask(lambda number: messages.Keep(number, upkeep.sendable(order)))
        answers = crew.answers(mailbox, crew.size, "Changing the ranks' memory", self._timeout_seconds, remedy)
        return upkeep.Outcome.of_all([answer.outcome for answer in answers])
