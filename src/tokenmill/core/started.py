"""What an engine gets once its model is loaded, in its own process or in ranks."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from tokenmill import upkeep
from tokenmill.core.adapters.store import AdapterSupply
from tokenmill.plan import Limits, Masks, Plan, StepResult

if TYPE_CHECKING:
    from tokenmill.runner.runner import Runner


class Step(Protocol):
    def wait(self) -> StepResult: ...


class Begun(Protocol):
    def draft_ids(self) -> Sequence[int]: ...

    def masks_for(self, draws: Sequence[int]) -> Masks:
        """Room for the masks of these draws, which the caller fills before `finish`."""

    def finish(self) -> Step: ...


class Launcher(Protocol):
    def launch(self, plan: Plan) -> Step:
        """Only queues the step. Steps run in the order in which they were launched."""

    def begin(self, plan: Plan) -> Begun:
        """Queues the body alone. The next launch must wait for its `finish`, unless the step is given up."""


class Keeper(Protocol):
    def obey(self, order: upkeep.Order) -> upkeep.Outcome:
        """Only while no step is in flight."""


class Started(NamedTuple):
    runner: Launcher
    limits: Limits
    device: str  # "cpu" or "cuda"
    dtype: str
    close: Callable[[], None]
    adapters: AdapterSupply | None = None
    draft: "Runner | None" = None  # of a draft model in this process
    check: Callable[[], None] = lambda: None  # raises EngineDeadError once the runner cannot go on
    keeper: Keeper | None = None
