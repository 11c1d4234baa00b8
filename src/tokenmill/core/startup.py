"""From a configuration to a runner with its weights and cache."""

import traceback
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.options import is_deterministic
from tokenmill.config.parallel import Seat, seat_of
from tokenmill.core import sizing
from tokenmill.core.cache_groups import grouped
from tokenmill.core.loading import load
from tokenmill.core.pooling import pooling_runner, suited_to_pooling
from tokenmill.core.runners import models_runner, with_drafter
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
from tokenmill.logs import logger
from tokenmill.parallel import ALONE, Peers
from tokenmill.plan import Limits
from tokenmill.weights.ledger import Ledger


class Site(NamedTuple):
    """Where a runner is to run, and with whom."""

    device: torch.device
    seat: Seat
    peers: Peers = ALONE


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
    """Loads all weights, sizes the cache from what they leave, and builds the runners."""
    args, peers = config.args, site.peers
    budget = sizing.MemoryBudget(args, kernels.device, num_sharing(site.seat, site.device), peers.everyone)
    ledgers = Ledgers(Ledger(), Ledger())
    model, adapters, pooling_head, head = load(config, kernels, wanted, peers, ledgers.model)
    keeper_of = partial(Keeper, config, kernels, ledgers, adapters)
    if config.model.borrowed is not None:  # only its layers can say which windows they have
        windows = tuple(spec.window for spec in model.attention_specs)
        config = replace(config, model=replace(config.model, windows=windows, num_layers=len(windows)))
        wanted = grouped(wanted, windows, with_draft_model=config.draft is not None)
    if adapters is not None:
        wanted = replace(wanted, num_adapter_slots=args.max_loras if args.enable_lora else 1)
    draft_model = None
    if config.draft is not None:  # every rank holds it whole: collectives would cost its steps more than they save
        draft_model = load(config.draft, kernels, wanted.for_draft_model(), ALONE, ledgers.draft_model).model
    sight, budget.for_images = load_sight(config, kernels, wanted, peers, ledgers.model)

    drafter = draft_model if head is None else head.as_decoder(torch.empty(0))
    layouts = sizing.cache_layouts(config, wanted, peers.stages.index, model, drafter)
    fit_cache = partial(sizing.fit_cache, config, wanted, layouts, kernels, cache_dtype, budget)
    device, dtype = kernels.device.type, str(kernels.dtype).removeprefix("torch.")
    if pooling_head is not None:
        pooling = pooling_runner(config, model, pooling_head, kernels, wanted, fit_cache, cache_dtype, peers.shards)
        return Started(*pooling, device, dtype, kernels.close, keeper=keeper_of([cast(Sleeper, pooling[0])]))

    limits = fit_cache()
    runner = models_runner(config, model, kernels, limits, cache_dtype, peers)
    runner.sight = sight
    launcher, runners = with_drafter(config, runner, head, draft_model, cache_dtype, peers.shards)
    draft = None if draft_model is None else runners[-1]
    return Started(launcher, limits, device, dtype, kernels.close, adapters, draft, keeper=keeper_of(runners))
