"""What a scheduler and its ranks say to each other, framed as in link.py. Nothing in it is pickled."""

from typing import TypeAlias

from tokenmill import link, upkeep
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.parallel import Seat
from tokenmill.core.ranks.plans import FlatPlan
from tokenmill.plan import StepResult

PULSE_SECONDS = 0.5


class Question(link.Message):
    number: int  # which its answers repeat


class Assign(Question):
    """Every rank answers with Port."""

    settings: link.Start
    rank: int
    seat: Seat
    host: str  # rank 0's


class Meet(Question):
    """Every rank answers with Met."""

    port: int


class Load(Question):
    """Every rank answers with Loaded."""


class Run(Question):
    """The last stage's first rank answers with Ran."""

    plan: FlatPlan


class Begin(Question):
    """Only the body. Where the plan has a draft model's steps, that rank answers with Drafted."""

    plan: FlatPlan


class Finish(Question):
    """The head of the step that was begun, answered as Run is. Only the answering rank's draws count."""

    draws: list[int]
    masks: memoryview


class ReadAdapter(Question):
    """Every rank answers with AdapterRead, and keeps its part of the factors under the question's number."""

    files: AdapterFiles


class Keep(Question):
    """Every rank answers with Kept."""

    order: upkeep.Sendable


class FillSlot(link.Message):
    slot: int
    adapter: int | None  # the number of the question that read it; OWN_ADAPTER; or none, to empty the slot


class DropAdapter(link.Message):
    adapter: int


OWN_ADAPTER = -1


class Answer(link.Message):
    number: int


class Port(Answer):
    port: int | None  # from rank 0


class Met(Answer):
    pass


class Loaded(Answer):
    ready: link.Ready
    own_adapter: bytes | None  # its digest


class Ran(Answer):
    result: StepResult


class Drafted(Answer):
    draft_ids: list[int]


class AdapterRead(Answer):
    outcome: link.AdapterLoaded


class Kept(Answer):
    outcome: upkeep.Outcome


class Pulse(link.Message):
    """A rank's process is alive, whatever its main thread does."""

    busy_at: str | None  # the line that the thread is at, unless it waits for a command, its card or other ranks


class Logged(link.Message):
    level: int
    text: str


class Broke(link.Message):
    """A rank's last message."""

    failure: link.Failed
    in_collective: bool  # so the cause may lie in another rank


Order: TypeAlias = Assign | Meet | Load | Run | Begin | Finish | ReadAdapter | Keep | FillSlot | DropAdapter
Word: TypeAlias = Port | Met | Loaded | Ran | Drafted | AdapterRead | Kept | Pulse | Logged | Broke
