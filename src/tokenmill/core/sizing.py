"""How large the batch and the cache may be. It is worked out, since a trial step would cost seconds."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from tokenmill.config import host
from tokenmill.config.engine import EngineConfig
from tokenmill.config.multi_token import head_shape
from tokenmill.config.options import EngineArgs
from tokenmill.config.parallel import num_ranks, stage_layers
from tokenmill.core.cache_groups import grouped, key_widths
from tokenmill.core.footprint import layer_scheme, step_bytes, weight_bytes
from tokenmill.core.offloading import check_host_has_room, fetched_bytes, offloaded_bytes
from tokenmill.core.state_sizing import slots_for, states_share
from tokenmill.errors import CapacityError
from tokenmill.kernels.interface import Kernels
from tokenmill.logs import amount, logger
from tokenmill.parallel import Group
from tokenmill.plan import Limits
from tokenmill.runner.caches import CacheLayout, Layers
from tokenmill.runner.inputs import table_bytes

GIB = 2**30
SHARE_OF_FREE = 0.9  # of what the weights leave, an engine takes at most this when it is not told
CPU_CACHE_BYTES = 4 * GIB  # by default; more only where one sequence of max_model_len needs it
LONGEST_DEFAULT_CONTEXT = 2**20  # the rotary table has a row for each position, and is made before the cache is sized


def wanted_limits(config: EngineConfig, device: torch.device) -> Limits:
    """The user's limits and the device's defaults, with as many blocks as those could fill."""
    args = config.args
    if device.type != "cuda":
        sequences, tokens, block_size = 256, 2048, 16
    elif torch.cuda.get_device_properties(device).total_memory < 70 * GIB:
        sequences, tokens, block_size = 256, 8192, 64
    else:
        sequences, tokens, block_size = 1024, 16384, 64
    length = args.max_model_len or _default_context(config)
    sequences, block_size = args.max_num_seqs or sequences, args.block_size or block_size
    tokens = min(args.max_num_batched_tokens or tokens, sequences * length)
    if not args.enable_chunked_prefill and tokens < length:
        if args.max_num_batched_tokens:
            logger.info("max_num_batched_tokens is raised to %d, since a prompt may not be cut into chunks.", length)
        tokens = length
    whole_image = min(config.vision.max_tokens, length) if config.vision and config.model.looks_ahead else 0
    if whole_image and tokens < whole_image + sequences - 1:  # or it would wait for all who decode before it
        tokens = whole_image + sequences - 1
        logger.info("max_num_batched_tokens is raised to %d, since an image may not be cut into chunks.", tokens)
    num_blocks = sequences * -(-length // block_size)
    switches = args.enable_prefix_caching, args.enable_chunked_prefill
    limits = Limits(length, sequences, tokens, num_blocks, block_size, *switches, whole_image_tokens=whole_image)
    switch_length = config.model.rotary.switch_length if config.model.rotary else None
    limits = replace(limits, num_stages=args.pipeline_parallel_size, switch_length=switch_length)
    widths, owners = key_widths(config.model, args.tensor_parallel_size), config.model.cache_owners
    return grouped(limits, config.model.windows, with_draft_model=bool(config.draft), widths=widths, owners=owners)


def _default_context(config: EngineConfig) -> int:
    length = config.model.context_length
    if config.model.rotary is None or length <= LONGEST_DEFAULT_CONTEXT:
        return length
    logger.warning(
        "The context is cut from the model's %d tokens to %d; for more, set max_model_len.",
        *(length, LONGEST_DEFAULT_CONTEXT),
    )
    return LONGEST_DEFAULT_CONTEXT


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return host.available_memory_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def resident_bytes(config: EngineConfig, device: torch.device, dtype: torch.dtype) -> int:
    """A lower estimate of the weights on one rank's device."""
    draft = weight_bytes(config.draft.model, dtype) if config.draft else 0
    return weight_bytes(config.model, dtype) // num_ranks(config.args) + draft - offloaded_bytes(config, device, dtype)


def check_weights_fit(config: EngineConfig, device: torch.device, dtype: torch.dtype, num_sharing: int = 1) -> None:
    """Before the download, and before the operating system would end the process for it."""
    check_host_has_room(config, device, dtype)
    ranks, needed = num_ranks(config.args), resident_bytes(config, device, dtype) * num_sharing
    if needed > (free := free_bytes(device)):
        if layer_scheme(config.model) is not None:
            remedy = "choose a smaller model"
        else:
            remedy = 'pass dtype="bfloat16"' if dtype == torch.float32 else 'pass quantization="int8" or "int4"'
        if device.type == "cuda":
            remedy += f", spread them over more than {ranks} of the cards with tensor_parallel_size"
            remedy += ", or raise cpu_offload_gb"
        names = repr(config.args.model) + (f" and its draft model {config.draft.args.model!r}" if config.draft else "")
        raise CapacityError(
            f"The weights of {names} take about {amount(needed)} of {device}, which has {amount(free)} free; "
            f"free some memory or {remedy}."
        )


class MemoryBudget:
    """All that this engine may take, weights included. Made before they are loaded."""

    def __init__(self, args: EngineArgs, device: torch.device, num_sharing: int, ranks: Group) -> None:
        """`num_sharing` of the engine's processes draw on this device's memory."""
        self._device, self._num_sharing, self.ranks = device, num_sharing, ranks
        self._forbidden: int | None = None
        self.for_images = 0  # bytes that are free, but which a vision tower's work will need
        self.for_weights = 0  # the same, for weights that a forecast does not load
        if device.type == "cuda" and args.gpu_memory_utilization:
            free = free_bytes(device)
            allowed = args.gpu_memory_utilization * torch.cuda.get_device_properties(device).total_memory
            if allowed > free:
                logger.info("gpu_memory_utilization allows %s, but only %s is free.", amount(allowed), amount(free))
            self._forbidden = max(free - int(allowed), 0) // num_sharing
        elif args.gpu_memory_utilization:
            logger.info("gpu_memory_utilization changes nothing on a CPU, where kv_cache_memory_bytes sizes the cache.")

    def left(self) -> tuple[int, int]:
        """Once the weights are loaded: what is free, and how much of that is to stay so."""
        free = max(free_bytes(self._device) // self._num_sharing - self.for_images - self.for_weights, 0)
        return free, int(free * (1 - SHARE_OF_FREE)) if self._forbidden is None else self._forbidden


def cache_layouts(
    config: EngineConfig, limits: Limits, stage: int, model: Layers, drafter: Layers | None
) -> list[CacheLayout]:
    """A rank's, and then that of a draft model or a multi-token head, which has its own part of every page."""
    first_layer = stage_layers(config.model.num_layers, limits.num_stages, stage).start
    layouts = [CacheLayout(model, config.model, limits, first_layer)]
    if drafter is not None:
        shape = head_shape(config.model) if config.draft is None else config.draft.model
        layouts.append(CacheLayout(drafter, shape, limits.in_one_group()))
    return layouts


def fit_cache(
    config: EngineConfig,
    wanted: Limits,
    layouts: Sequence[CacheLayout],
    kernels: Kernels,
    cache_dtype: torch.dtype,
    budget: MemoryBudget,
) -> Limits:
    """Sets the numbers of blocks and state slots, and shortens a default context that they could not hold."""
    args, block_size = config.args, wanted.block_size
    # A stage may have only recurrent layers.
    block_bytes = wanted.num_groups * sum(layout.page_bytes(block_size, cache_dtype) for layout in layouts) or 1
    slot_bytes = layouts[0].slot_bytes(getattr(torch, wanted.state_dtype), kernels.activation_dtype)
    free, kept_free = budget.left()
    room = free - kept_free - step_bytes(config.model, wanted, kernels, args.tensor_parallel_size) - table_bytes(wanted)
    room -= step_bytes(config.draft.model, wanted, kernels) if config.draft else 0
    room -= fetched_bytes(config, kernels.device, kernels.dtype)
    if config.drafts_by_head:  # its steps, and the model's hidden states until it has read them
        room -= step_bytes(head_shape(config.model), wanted.for_head(), kernels, args.tensor_parallel_size)
        room -= wanted.max_num_batched_tokens * config.model.hidden_size * kernels.activation_dtype.itemsize
    on_cpu = kernels.device.type == "cpu"
    chosen_bytes = args.kv_cache_memory_bytes or (host.cpu_cache_bytes_setting() if on_cpu else None)
    if wanted.num_state_slots:
        total = room if args.num_gpu_blocks_override else chosen_bytes or room
        is_lazy = on_cpu and not chosen_bytes
        wanted = _fit_states(wanted, args, total, block_bytes, slot_bytes, is_lazy=is_lazy, ranks=budget.ranks)
    state_bytes = wanted.num_state_slots * slot_bytes
    if args.num_gpu_blocks_override:
        num_blocks, remedy = args.num_gpu_blocks_override, "raise num_gpu_blocks_override"
    elif chosen_bytes:
        num_blocks = min(max(chosen_bytes - state_bytes, 0) // block_bytes, wanted.num_blocks)
        remedy = "raise kv_cache_memory_bytes"
    else:
        num_blocks = min(max(room - state_bytes, 0) // block_bytes, wanted.num_blocks)
        remedy = "free some memory" if on_cpu else "free some memory, raise gpu_memory_utilization"
        remedy += " or lower max_num_batched_tokens and max_num_seqs"
        if on_cpu:
            num_blocks = min(num_blocks, max(CPU_CACHE_BYTES // block_bytes, _context_blocks(wanted)))

    num_blocks = budget.ranks.least(num_blocks)  # a block's number means the same on every rank
    limits, cache_bytes = replace(wanted, num_blocks=num_blocks), num_blocks * block_bytes
    if num_blocks == 0:
        raise CapacityError(f"No memory is left for the cache beside the weights and a step's work; {remedy}.")
    if cache_bytes + state_bytes > room + kept_free:
        raise CapacityError(
            f"A cache of {amount(cache_bytes + state_bytes)} does not fit in the {amount(max(room + kept_free, 0))} "
            "left beside the weights and a step's work; lower kv_cache_memory_bytes or num_gpu_blocks_override."
        )
    limits = replace(limits, max_model_len=_fitted_context(limits, args, cache_bytes, remedy))
    size = f"up to {amount(cache_bytes)}, taken as it fills" if on_cpu else amount(cache_bytes)
    context = f"{limits.max_model_len:,}"
    if (context_room := _context_blocks(limits) * block_size) < limits.max_model_len:
        context += f", which takes the room of {context_room:,} since layers with a window free what lies behind it"
    logger.info("The cache holds %s tokens (%s); the context is %s.", f"{num_blocks * block_size:,}", size, context)
    if limits.num_state_slots:
        logger.info(
            "It also holds %s recurrent states in %s (%s), for running requests and snapshots of prefixes.",
            *(f"{limits.num_state_slots:,}", limits.state_dtype, "up to " * on_cpu + amount(state_bytes)),
        )
    return limits


def _fit_states(
    wanted: Limits, args: EngineArgs, total: int, block_bytes: int, slot_bytes: int, *, is_lazy: bool, ranks: Group
) -> Limits:
    """Sets the number of state slots within `total` bytes, and lets no more requests run than those can serve.

    A cache that `is_lazy` takes memory as it fills, which snapshots would in the end do to all of it.
    """
    all_pages = (args.num_gpu_blocks_override or wanted.num_blocks) * block_bytes
    one_context = all_pages if args.num_gpu_blocks_override else _context_blocks(wanted) * block_bytes
    share = states_share(total, all_pages, one_context, is_context_chosen=bool(args.max_model_len))
    if is_lazy:
        share = min(share, max(CPU_CACHE_BYTES, slots_for(wanted, wanted.max_num_seqs) * slot_bytes))
    count = min(share // slot_bytes, wanted.num_state_slots) if slot_bytes else wanted.num_state_slots
    count = ranks.least(max(count, slots_for(wanted, 1)))
    num_running = bisect_right(range(1, wanted.max_num_seqs + 1), count, key=partial(slots_for, wanted))
    if num_running < wanted.max_num_seqs:
        logger.info(
            "max_num_seqs is lowered from %d to %d, since each request needs a recurrent state of %s.",
            *(wanted.max_num_seqs, num_running, amount(slot_bytes)),
        )
    return replace(wanted, num_state_slots=count, max_num_seqs=num_running)


def _context_blocks(limits: Limits) -> int:
    """The fewest that hold one sequence of max_model_len."""
    return -(-limits.pages_for(limits.max_model_len) // limits.num_groups)


def _fitted_context(limits: Limits, args: EngineArgs, cache_bytes: int, remedy: str) -> int:
    length = bisect_right(range(1, limits.max_model_len + 1), limits.num_pages, key=limits.pages_for)
    if length < limits.max_model_len:
        if args.max_model_len:
            raise CapacityError(
                f"max_model_len={args.max_model_len} does not fit in a cache of {length} tokens "
                f"({amount(cache_bytes)}); lower it, or {remedy}."
            )
        logger.warning(
            "The context is cut from the model's %d tokens to the %d that the cache holds; for more, %s.",
            *(limits.max_model_len, length, remedy),
        )
    return length
