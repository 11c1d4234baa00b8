"""What starting a model that pools has of its own: its limits, its dtype and its runner."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.core import sizing
from tokenmill.core.started import Launcher
from tokenmill.kernels.interface import Kernels
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.pooling import PoolingHead
from tokenmill.logs import logger
from tokenmill.parallel import Group
from tokenmill.plan import Limits
from tokenmill.runner.encoder import EncoderRunner, blocks_for_a_step
from tokenmill.runner.pooling import PoolingRunner

# An encoder is small, so on a GPU a step of the usual size would take less time than launching it does.
ENCODER_STEP_FACTOR = 2


def suited_to_pooling(config: EngineConfig, device: torch.device) -> EngineConfig:
    """With the defaults that a pooling model has in place of the engine's."""
    pooler, model, args = config.model.pooler, config.model, copy.copy(config.args)
    assert pooler is not None
    if args.max_model_len is None and pooler.max_length is not None and pooler.max_length < model.context_length:
        args.max_model_len = pooler.max_length
    if pooler.needs_whole_prompts:
        args.enable_prefix_caching = args.enable_chunked_prefill = False
    if pooler.encoder is not None and device.type == "cuda":
        if args.dtype == "auto" and model.checkpoint_dtype == "float32":
            args.dtype = "float16"  # three more bits than bfloat16, and the norms keep every value within its range
        usual = sizing.wanted_limits(replace(config, args=args), device)
        args.max_num_seqs = args.max_num_seqs or ENCODER_STEP_FACTOR * usual.max_num_seqs
        args.max_num_batched_tokens = args.max_num_batched_tokens or ENCODER_STEP_FACTOR * usual.max_num_batched_tokens
    return replace(config, args=args)


def pooling_runner(
    config: EngineConfig,
    model: Decoder,
    head: PoolingHead,
    kernels: Kernels,
    wanted: Limits,
    fit_cache: Callable[[], Limits],
    cache_dtype: torch.dtype,
    shards: Group,
) -> tuple[Launcher, Limits]:
    # Whether a card's captured collectives can be trusted is tried only on steps that draw.
    records = not config.args.enforce_eager and shards.size == 1
    shape = config.model
    if head.pooler.encoder is not None:
        limits = replace(wanted, num_blocks=blocks_for_a_step(wanted))
        logger.info("An input may have %s tokens.", f"{limits.max_model_len:,}")
        return cast(Launcher, EncoderRunner(model, head, shape, kernels, limits, records=records)), limits
    limits, state_size = fit_cache(), shape.embedding_size or shape.hidden_size
    runner = PoolingRunner(model, shape, kernels, limits, cache_dtype, shards, head=head, state_size=state_size)
    runner.is_recording = records
    return cast(Launcher, runner), limits
