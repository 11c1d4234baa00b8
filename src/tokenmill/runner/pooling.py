"""The runner of a decoder that pools: the usual body, and no draws."""

from typing import Any

from tokenmill.layers.pooling import PoolingHead
from tokenmill.plan import Plan
from tokenmill.runner.pooled import PooledStep, launch_pooling
from tokenmill.runner.runner import Runner


class PoolingRunner(Runner):
    def __init__(self, *arguments: Any, head: PoolingHead, state_size: int) -> None:
        super().__init__(*arguments)
        self._head = head
        self._states = self.picked.new_empty(self._max_tokens, state_size)

    def begin(self, plan: Plan) -> PooledStep:  # type: ignore[override]
        tokens = self._recorder.padded(plan.num_tokens)

        def body() -> None:
            hidden = self._forward(self._inputs.batch(shape)[0])
            self._keep_rows(self.model.logits(hidden, None), self._states)

        with self.kernels.active():
            shape = self._inputs.send(plan, tokens, (), 1)
            self._recorder.run(("body", shape), plan.num_tokens, body)
            return launch_pooling(self._head, self._states[: plan.num_tokens], plan.chunks)
