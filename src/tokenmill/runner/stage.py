"""The runner of one stage of a pipeline. Hidden states cross between recorded steps, never within one."""

from dataclasses import replace
from typing import Any

import torch

from tokenmill.config.model import ModelConfig
from tokenmill.config.parallel import stage_layers
from tokenmill.layers.decoder import Decoder
from tokenmill.parallel import Group
from tokenmill.plan import Plan
from tokenmill.runner.runner import BegunStep, Runner
from tokenmill.runner.scores import Scores


class StageRunner(Runner):
    """Only the last stage samples, and its plans have no pending tokens."""

    def __init__(self, model: Decoder, config: ModelConfig, *arguments: Any, stages: Group) -> None:
        layers = stage_layers(config.num_layers, stages.size, stages.index)
        super().__init__(model, config, *arguments, first_layer=layers.start)  # type: ignore[misc]
        self._stages = stages
        seam = self._seam = self.picked.new_zeros(self._max_tokens, self.picked.shape[1])
        self._outgoing = None if stages.is_last else torch.empty_like(seam)
        if not stages.is_first:
            self.model = replace(self.model, embed=lambda batch: seam[: len(batch.token_ids)])

    def _begin(self, plan: Plan) -> BegunStep:
        if not self._stages.is_first:
            self._stages.receive(self._seam[: plan.num_tokens])
        if (outgoing := self._outgoing) is None:
            return super()._begin(plan)
        shape, images = self._send(plan, (), 1)

        def body() -> None:
            self._keep_rows(self._forward(self._inputs.batch(shape)[0], images), outgoing)

        self._recorder_for(images).run(("body", shape), plan.num_tokens, body)
        self._stages.send_on(outgoing[: plan.num_tokens])
        return BegunStep(self, (), 1, shape.routed, Scores(self.kernels, self._vocab_size))
