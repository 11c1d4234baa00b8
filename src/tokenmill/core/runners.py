"""Chooses and builds the runners of a model that generates. core/pooling.py has those of one that pools."""

from functools import partial
from typing import NamedTuple

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.core.started import Launcher
from tokenmill.kernels.interface import Kernels
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.multi_token import MultiTokenHead
from tokenmill.logs import logger
from tokenmill.parallel import Group, Peers
from tokenmill.plan import Limits
from tokenmill.runner.capture_check import replays_correctly
from tokenmill.runner.multi_token import FollowedRunner, HeadRunner, SelfDraftingRunner
from tokenmill.runner.runner import Runner
from tokenmill.runner.speculative import DraftingRunner
from tokenmill.runner.stage import StageRunner


class Runners(NamedTuple):
    launcher: Launcher  # runs whole plans
    each: list[Runner]  # the model's, then that of a draft model or a multi-token head


def models_runner(
    config: EngineConfig, model: Decoder, kernels: Kernels, limits: Limits, cache_dtype: torch.dtype, peers: Peers
) -> Runner:
    whole = FollowedRunner if config.drafts_by_head else Runner
    kind = whole if peers.stages.size == 1 else partial(StageRunner, stages=peers.stages)
    runner = kind(model, config.model, kernels, limits, cache_dtype, peers.shards)
    runner.is_recording = not config.args.enforce_eager and peers.shards.can_be_recorded
    if runner.is_recording and peers.shards.size > 1 and not replays_correctly(runner, peers.everyone):
        runner.is_recording = False
        logger.warning(
            "A captured step differs from an uncaptured one on these ranks, so all run uncaptured, which is slower; "
            "try another version of torch, NCCL or the driver."
        )
    return runner


def with_drafter(
    config: EngineConfig,
    runner: Runner,
    head: MultiTokenHead | None,
    draft_model: Decoder | None,
    cache_dtype: torch.dtype,
    shards: Group,
) -> Runners:
    """Adds a runner for whichever of the two there is."""
    if head is not None:
        drafting = HeadRunner(head, config.model, runner, cache_dtype, shards)
        return Runners(SelfDraftingRunner(runner, drafting), [runner, drafting])
    if config.draft is None or draft_model is None:
        return Runners(runner, [runner])
    limits = runner.limits.for_draft_model()
    if limits.max_model_len < runner.limits.max_model_len:
        logger.info("Drafts end at the draft model's context, %d tokens.", limits.max_model_len)
    draft = Runner(draft_model, config.draft.model, runner.kernels, limits, cache_dtype, shards, runner.drawn)
    draft.is_recording = not config.draft.args.enforce_eager and (shards.size == 1 or runner.is_recording)
    return Runners(DraftingRunner(runner, draft), [runner, draft])
