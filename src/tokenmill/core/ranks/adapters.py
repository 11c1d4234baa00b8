"""Adapters whose factors lie in the ranks. The scheduler's store decides what is kept, by holding claims on them."""

import weakref
from dataclasses import dataclass

from tokenmill import link
from tokenmill.config.adapter import AdapterFiles
from tokenmill.core.adapters.store import Accepted, AdapterSupply
from tokenmill.core.ranks import messages
from tokenmill.core.ranks.crew import Crew
from tokenmill.errors import ModelError


@dataclass(frozen=True)
class Claim:
    number: int


class RankAdapters:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def supply(self, own_digest: bytes | None) -> AdapterSupply:
        if own_digest is None:
            return AdapterSupply(self.fill, self)
        return AdapterSupply(self.fill, None, (own_digest, Claim(messages.OWN_ADAPTER)))

    def fill(self, slot: int, claim: Claim | None) -> None:
        self._crew.tell(messages.FillSlot(slot, None if claim is None else claim.number))

    def read(self, files: AdapterFiles) -> tuple[Accepted, Claim]:
        answers = self._crew.ask_all("Reading an adapter", lambda number: messages.ReadAdapter(number, files))
        claim = Claim(answers[0].number)
        weakref.finalize(claim, self._crew.tell, messages.DropAdapter(claim.number))
        outcomes: list[link.AdapterLoaded] = [answer.outcome for answer in answers]
        digest = outcomes[0].digest
        if digest is None or any(each.digest != digest for each in outcomes):
            unlike = f"The ranks found different files for the adapter {files.source!r}; give all machines the same."
            raise ModelError(next((each.refusal for each in outcomes if each.refusal), unlike))
        return Accepted(files, digest, {}), claim

    def read_again(self, accepted: Accepted) -> Claim | None:
        try:
            found, claim = self.read(accepted.files)
        except ModelError:
            return None
        return claim if found.digest == accepted.digest else None
