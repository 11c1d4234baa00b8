"""From a configuration to a runner with its weights and cache."""

import time
import traceback
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.environment import switch
from tokenmill.config.multi_token import head_shape
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import Seat, seat_of, stage_layers
from tokenmill.config.quantisation import describe_quantisation
from tokenmill.core import loading, sizing
from tokenmill.core.cache_groups import grouped
from tokenmill.core.pooling import pooling_runner, suited_to_pooling
from tokenmill.core.seating import num_sharing, take_seat
from tokenmill.core.speculation import plan_speculation
from tokenmill.core.started import Started
from tokenmill.core.state_sizing import with_states
from tokenmill.core.upkeep.keeper import Keeper, Ledgers, Sleeper
from tokenmill.core.vision import load_sight
from tokenmill.errors import CapacityError
from tokenmill.kernels.choice import choose_cache_dtype, choose_dtype, choose_kernels
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import CacheKind
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.rotary import Rotary
from tokenmill.logs import logger
from tokenmill.parallel import ALONE, Peers
from tokenmill.plan import Limits
from tokenmill.runner.caches import CacheLayout
from tokenmill.runner.capture_check import replays_correctly
from tokenmill.runner.multi_token import FollowedRunner, HeadRunner, SelfDraftingRunner
from tokenmill.runner.runner import Runner
from tokenmill.runner.speculative import DraftingRunner
from tokenmill.runner.stage import StageRunner
from tokenmill.weights.ledger import Ledger


class Site(NamedTuple):
    """Where a runner is to run, and with whom."""

    device: torch.device
    seat: Seat
    peers: Peers = ALONE


def is_deterministic(args: EngineArgs) -> bool:
    return switch("BATCH_INVARIANT") if args.deterministic is None else args.deterministic


def prepare(config: EngineConfig, site: Site) -> tuple[EngineConfig, Kernels, torch.dtype, Limits]:
    """All that is settled before a weight is read. The dtype is the cache's, and the kernels are to be closed."""
    device = site.device
    if config.model.pooler is not None:
        config = suited_to_pooling(config, device)
    dtype = choose_dtype(config.args.dtype, config.model, device)
    cache_dtype = choose_cache_dtype(config.args.kv_cache_dtype, dtype)
    wanted = sizing.wanted_limits(config, device)
    wanted = replace(wanted, speculation=plan_speculation(config, wanted, device, dtype))
    wanted = with_states(wanted, config, device, str(dtype).removeprefix("torch."), is_deterministic(config.args))
    sizing.check_weights_fit(config, device, dtype, num_sharing(site.seat, device))
    cache = CacheKind(wanted.block_size, cache_dtype)
    kernels = choose_kernels(device, dtype, config.model, cache, deterministic=is_deterministic(config.args))
    return config, kernels, cache_dtype, wanted


def start_runner(config: EngineConfig, site: Site | None = None) -> Started:
    if site is None:
        seat = seat_of(config.args, config.replica)
        site = Site(take_seat(config.args, seat), seat)
    config, kernels, cache_dtype, wanted = prepare(config, site)
    place = torch.cuda.get_device_name(site.device) if site.device.type == "cuda" else "the CPU"
    logger.info("Running on %s, with %s.", place, kernels.description)
    if site.peers.everyone.size > 1:
        logger.info("%s.", site.peers.description)
    try:
        with kernels.active():
            return _load(config, kernels, cache_dtype, wanted, site)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # a notebook keeps the traceback, which would keep the weights
        kernels.close()
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise CapacityError(
                f"{config.args.model!r} and its cache ran out of memory on {place}; "
                "free some, or lower gpu_memory_utilization, kv_cache_memory_bytes or max_model_len."
            ) from None
        raise


def _load(config: EngineConfig, kernels: Kernels, cache_dtype: torch.dtype, wanted: Limits, site: Site) -> Started:
    args, peers = config.args, site.peers
    budget = sizing.MemoryBudget(args, kernels.device, num_sharing(site.seat, site.device), peers.everyone)
    ledgers = Ledgers(Ledger(), Ledger())
    model, adapters, pooling_head, head = _load_model(config, kernels, wanted, peers, ledgers.model)
    keeper = partial(Keeper, config, kernels, ledgers, adapters)
    if config.model.borrowed is not None:  # only its layers can say which windows they have
        windows = tuple(spec.window for spec in model.attention_specs)
        config = replace(config, model=replace(config.model, windows=windows, num_layers=len(windows)))
        wanted = grouped(wanted, windows, with_draft_model=config.draft is not None)
    if adapters is not None:
        wanted = replace(wanted, num_adapter_slots=args.max_loras if args.enable_lora else 1)
    # Every rank holds a draft model whole: it is small, and collectives would cost its steps more than they save.
    draft_model = None
    if config.draft is not None:
        draft_model = _load_model(config.draft, kernels, _for_draft_model(wanted), ALONE, ledgers.draft_model).model
    sight, budget.for_images = load_sight(config, kernels, wanted, peers, ledgers.model)
    first_layer = stage_layers(config.model.num_layers, peers.stages.size, peers.stages.index).start
    layouts = [CacheLayout(model, config.model, wanted, first_layer)]
    if config.draft and draft_model:
        layouts.append(CacheLayout(draft_model, config.draft.model, wanted.in_one_group()))
    if head is not None:
        layouts.append(CacheLayout(head.as_decoder(torch.empty(0)), head_shape(config.model), wanted.in_one_group()))
    fit_cache = partial(sizing.fit_cache, config, wanted, layouts, kernels, cache_dtype, budget)
    dtype = str(kernels.dtype).removeprefix("torch.")
    if pooling_head is not None:
        pooling = pooling_runner(config, model, pooling_head, kernels, wanted, fit_cache, cache_dtype, peers.shards)
        return Started(*pooling, kernels.device.type, dtype, kernels.close, keeper=keeper([cast(Sleeper, pooling[0])]))

    limits = fit_cache()
    runner = _new_runner(config, model, kernels, limits, cache_dtype, peers)
    runner.sight = sight
    started = Started(runner, limits, kernels.device.type, dtype, kernels.close, adapters, keeper=keeper([runner]))
    if head is not None:
        drafting = HeadRunner(head, config.model, runner, cache_dtype, peers.shards)
        return started._replace(runner=SelfDraftingRunner(runner, drafting), keeper=keeper([runner, drafting]))
    if config.draft is None or draft_model is None:
        return started
    draft_limits = _for_draft_model(limits)
    if draft_limits.max_model_len < limits.max_model_len:
        logger.info("Drafts end at the draft model's context, %d tokens.", draft_limits.max_model_len)
    draft = Runner(draft_model, config.draft.model, kernels, draft_limits, cache_dtype, peers.shards, runner.drawn)
    draft.is_recording = not config.draft.args.enforce_eager and (peers.shards.size == 1 or runner.is_recording)
    return started._replace(runner=DraftingRunner(runner, draft), draft=draft, keeper=keeper([runner, draft]))


def _new_runner(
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


def _load_model(config: EngineConfig, kernels: Kernels, limits: Limits, peers: Peers, ledger: Ledger) -> loading.Loaded:
    began, shape = time.perf_counter(), config.model
    rotary = None
    if shape.rotary is not None:
        sizes = limits.max_model_len, limits.max_num_batched_tokens
        rotary = Rotary(shape.rotary, *sizes, kernels.device, takes_images=config.vision is not None)
    loaded = loading.load(config, kernels, rotary, peers, ledger)
    if shape.borrowed is not None:
        from tokenmill.core.self_check import checked  # imports transformers

        loaded = loaded._replace(model=checked(loaded.model, config, limits.block_size))
    traits = filter(None, [shape.family, str(kernels.dtype).removeprefix("torch."), describe_quantisation(shape)])
    logger.info("Loaded %s (%s) in %.1f s.", config.args.model, ", ".join(traits), time.perf_counter() - began)
    return loaded


def _for_draft_model(limits: Limits) -> Limits:
    assert limits.speculation is not None
    length = min(limits.max_model_len, limits.speculation.draft_context)
    return replace(limits, max_model_len=length, num_adapter_slots=0, speculation=None)
