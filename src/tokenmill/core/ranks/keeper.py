"""Stands in for the ranks' keepers."""

from tokenmill import upkeep
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.crew import Crew


class RankKeeper:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def obey(self, order: upkeep.Order) -> upkeep.Outcome:
        sendable = upkeep.sendable(order)
        answers = self._crew.ask_all("Changing the ranks' memory", lambda number: messages.Keep(number, sendable))
        return upkeep.Outcome.of_all([answer.outcome for answer in answers])
