"""A runner with a draft model, whose draws reach the model's step without passing through the host."""

from dataclasses import replace

from torch import Tensor

from tokenmill.plan import Plan
from tokenmill.runner.runner import BegunStep, Runner, StepInFlight
from tokenmill.runner.transfer import Download


class DraftingRunner:
    """Both models look up pending tokens in the target's `drawn`, where the drafts follow its own draws."""

    def __init__(self, target: Runner, draft: Runner) -> None:
        self.model, self.kernels = target.model, target.kernels
        self.target, self.draft = target, draft

    def launch(self, plan: Plan) -> StepInFlight:
        return self.begin(plan).finish()

    def begin(self, plan: Plan) -> BegunStep:
        if not plan.draft_steps:
            return self.target.begin(plan)
        first = end = self.target.limits.max_draws
        with self.kernels.active():
            for step in plan.draft_steps:
                draws = self.draft.queue(step)
                self._keep(draws, end)
                end += len(draws)
            download = Download([self.target.drawn[first:end]])  # before the target's padding rows overwrite them
        return replace(self.target.begin(plan), drafts=download)

    def _keep(self, draws: Tensor, first: int) -> None:
        self.target.drawn[first : first + len(draws)].copy_(draws)
