"""One step on the device: the body, from token ids to hidden states, then the head, from those to new token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.interface import Kernels, Recorder
from tokenmill.kernels.operands import Batch
from tokenmill.layers.decoder import Decoder
from tokenmill.parallel import Group
from tokenmill.plan import Chunk, Job, Limits, Masks, Plan, StepResult
from tokenmill.runner.caches import CacheLayout
from tokenmill.runner.edits import LogitEditor
from tokenmill.runner.images import Sight, StepImages
from tokenmill.runner.inputs import BodyShape, StepInputs
from tokenmill.runner.masks import MaskBuffer
from tokenmill.runner.routing import uniform_routing
from tokenmill.runner.scores import Scores
from tokenmill.runner.transfer import Download


@dataclass(frozen=True)
class StepInFlight:
    drawn: Download
    scores: Scores
    prompt_scores: Scores
    drafts: Download | None = None

    def wait(self) -> StepResult:
        (token_ids,) = self.drawn.wait()
        draft_ids = () if self.drafts is None else self.drafts.wait()[0]
        return StepResult(token_ids, self.scores.wait(), self.prompt_scores.wait(), draft_ids)


class Runner:
    """`launch` only queues work, and never waits for the device, unless a vision tower does.

    Body and head are each recorded once for a padded size and then replayed. A step that needs what lies inside one
    (all hidden states for prompt logprobs, the logits for edits and logprobs) runs that one unrecorded, and so does
    a body with an image's tokens. Steps with adapters have recordings of their own, and expect the plan's slots to be
    filled.
    """

    def __init__(
        self,
        model: Decoder,
        config: ModelConfig,
        kernels: Kernels,
        limits: Limits,
        cache_dtype: torch.dtype,
        shards: Group,
        pending: Tensor | None = None,
        first_layer: int = 0,
    ) -> None:
        """A draft model's runner looks pending tokens up in `pending`, which is its target's draws."""
        limits = limits if pending is None else limits.in_one_group()
        self.model = model
        self.kernels = kernels
        self.limits = limits
        self.sight: Sight | None = None  # for a model that takes images
        self._shards = shards
        self._vocab_size = config.vocab_size
        self._recorder = self._devices_recorder = kernels.recorder() if model.can_be_recorded else Recorder()
        layout = self._layout = CacheLayout(model, config, limits, first_layer)
        self._groups, self._caches = layout.groups, layout.allocate(limits, kernels, cache_dtype)
        device = kernels.device
        max_tokens = self._max_tokens = self._recorder.padded(limits.max_num_batched_tokens)
        max_rows = self._recorder.padded(limits.max_draws)
        self._inputs = StepInputs(limits, max_tokens, max_rows, model.rotary, kernels)
        # The two seams: from the body to the head, and from the head to the next step's body.
        self.picked = torch.zeros(max_rows, config.hidden_size, dtype=kernels.activation_dtype, device=device)
        self.drawn = torch.zeros(max_rows + limits.max_drafts, dtype=torch.int32, device=device)
        self._every_token = torch.arange(max_tokens, dtype=torch.int32, device=device)
        self._pending = self.drawn if pending is None else pending
        self._editor = LogitEditor(kernels, config.vocab_size, self._pending)
        self.masks = MaskBuffer(kernels, max_rows, config.vocab_size)

    @property
    def is_recording(self) -> bool:
        return self._recorder is self._devices_recorder

    @is_recording.setter
    def is_recording(self, wanted: bool) -> None:
        self._recorder = self._devices_recorder if wanted else Recorder()

    def caches(self) -> list[Tensor]:
        return [each for cache in self._caches for each in cache if isinstance(each, Tensor)]

    def forget_recordings(self) -> None:
        self._devices_recorder.forget()

    def forget_images(self) -> None:
        if self.sight is not None:
            self.sight.forget()

    def launch(self, plan: Plan) -> StepInFlight:
        return self.begin(plan).finish()

    def begin(self, plan: Plan) -> "BegunStep":
        """Launches the body. Nothing else may be launched before its head."""
        with self.kernels.active():
            return self._begin(plan)

    def queue(self, plan: Plan) -> Tensor:
        """Within `kernels.active()`. Returns the draws, which stay on the device."""
        begun = self._begin(plan)
        self.launch_head(begun)
        return self.drawn[: len(begun.drawing)]

    def _begin(self, plan: Plan) -> "BegunStep":
        drawing = plan.drawing()
        rows = self._recorder.padded(max(len(drawing), 1))
        shape, images = self._send(plan, drawing, rows)
        return BegunStep(self, drawing, rows, shape.routed, self._launch_body(plan, shape, images))

    def _send(self, plan: Plan, drawing: Sequence[Chunk], rows: int) -> tuple[BodyShape, StepImages | None]:
        if plan.copies is not None:
            self._layout.copy(plan.copies, self._caches)
        images = None if self.sight is None else self.sight.images_of(plan)
        tokens = plan.num_tokens if images else self._recorder.padded(plan.num_tokens)
        return self._inputs.send(plan, tokens, drawing, rows), images

    def _forward(self, batch: Batch, images: StepImages | None = None) -> Tensor:
        model = self.model
        if images is not None:
            model, batch = replace(model, embed=images.inserting(model.embed)), replace(batch, ahead=images.ahead)
        batches = self._inputs.for_groups(batch)
        return model.forward([batches[group] for group in self._groups], self._caches)

    def _keep_rows(self, rows: Tensor, kept: Tensor) -> None:
        """Copies them all to the start of `kept`. It is a kernel, since a CPU records nothing else."""
        self.kernels.take_rows(rows, self._every_token[: len(rows)], kept[: len(rows)])

    def _recorder_for(self, images: StepImages | None) -> Recorder:
        return Recorder() if images else self._recorder

    def _launch_body(self, plan: Plan, shape: BodyShape, images: StepImages | None) -> Scores:
        chunks = plan.chunks

        def body() -> Tensor:
            batch, sampled_tokens = self._inputs.batch(shape)
            self.kernels.fill_pending(batch.token_ids, self._pending)
            hidden = self._forward(batch, images)
            self.kernels.take_rows(hidden, sampled_tokens, self.picked[: len(sampled_tokens)])
            return hidden

        def prompt_logits(job: Job, hidden: Tensor) -> Tensor:
            if job.adapter is None:
                return self.model.logits(hidden, None)
            return self.model.logits(
                hidden, uniform_routing(plan.adapter_slots[job.adapter], len(hidden), hidden.device)
            )

        scores = Scores(self.kernels, self._vocab_size)
        if any(chunk.scored for chunk in chunks):
            scores.add_prompts(chunks, body(), prompt_logits)
        else:
            self._recorder_for(images).run(("body", shape), plan.num_tokens, body)
        return scores

    def launch_head(self, step: "BegunStep") -> Scores:
        drawing, rows, routed, masks = step.drawing, step.rows, step.routed, step.staged_masks
        if masks is not None:
            self.masks.send(masks)

        def logits_of(count: int) -> Tensor:
            logits = self.model.logits(self.picked[:count], self._inputs.head_routing(rows, routed))
            if masks is not None:
                self.masks.apply(logits)  # as in vLLM, logprobs are those among the allowed tokens
            return logits

        def sample(logits: Tensor) -> None:
            self.kernels.sample(logits, self._inputs.draws(rows, len(logits)), self.drawn[: len(logits)])
            self._shards.copy_first(self.drawn[: len(logits)])  # unlike processors may round a near tie differently

        scores = Scores(self.kernels, self._vocab_size)
        has_edits = any(chunk.history is not None for chunk in drawing)
        has_logprobs = any(chunk.job.sampling.logprobs is not None for chunk in drawing)
        if has_edits or has_logprobs:
            logits = logits_of(len(drawing))
            edited = logits.clone() if has_edits and has_logprobs else logits  # raw logprobs are the model's own
            self._editor.apply(edited, drawing)
            sample(edited)
            scores.add_draws(drawing, logits, edited, self._inputs.draws(rows, len(logits)), self.drawn)
        elif drawing:
            self._recorder.run(("head", rows, routed, masks is not None), len(drawing), lambda: sample(logits_of(rows)))
        return scores


@dataclass
class BegunStep:
    runner: Runner
    drawing: Sequence[Chunk]
    rows: int  # padded
    routed: bool
    prompt_scores: Scores
    drafts: Download | None = None
    staged_masks: Tensor | None = None

    def draft_ids(self) -> Sequence[int]:
        """Waits for a draft model's steps, but not for the body."""
        return () if self.drafts is None else self.drafts.wait()[0]

    def masks_for(self, draws: Sequence[int]) -> Masks:
        with self.runner.kernels.active():
            self.staged_masks, masks = self.runner.masks.stage(draws)
        return masks

    def finish(self) -> StepInFlight:
        with self.runner.kernels.active(), self.runner.kernels.between_kernels():
            scores = self.runner.launch_head(self)
            drawn = Download([self.runner.drawn[: len(self.drawing)]])
        return StepInFlight(drawn, scores, self.prompt_scores, self.drafts)
