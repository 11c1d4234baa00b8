"""The limits that a start would come to, by the same sizing, with estimates in the place of the weights."""

from dataclasses import replace
from typing import NamedTuple

import torch

from tokenmill.config.engine import EngineConfig
from tokenmill.config.model import ModelConfig
from tokenmill.config.multi_token import head_shape
from tokenmill.config.parallel import Seat, num_ranks, seat_of, stage_layers, uses_ray
from tokenmill.core import sizing, vision
from tokenmill.core.footprint import weight_bytes
from tokenmill.core.seating import num_sharing
from tokenmill.core.startup import Site, prepare
from tokenmill.kernels.choice import choose_device
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, DeltaSpec, Norm
from tokenmill.parallel import Group
from tokenmill.plan import Limits
from tokenmill.runner.caches import CacheLayout


class Forecast(NamedTuple):
    """Of the rank that has the least room."""

    limits: Limits
    wanted: Limits  # with memory to spare
    device: str
    dtype: str
    weight_bytes: int  # its own
    free_bytes: int  # its share, before the start
    has_cache: bool


def forecast(config: EngineConfig, stored_bytes: int = 0) -> Forecast:
    """Raises what the start would. Under Ray, each rank is taken to have a device like this machine's first.

    `stored_bytes` is the size of a checkpoint that loads as it is stored. Only that shows how much is left unquantised.
    """
    args = config.args
    ranks = [(replica, rank) for replica in range(args.data_parallel_size) for rank in range(num_ranks(args))]
    seats = [(rank, Seat() if uses_ray(args) else seat_of(args, replica, rank)) for replica, rank in ranks]
    kind = "cuda" if args.device_ids else args.device
    sites = [(rank, Site(choose_device(kind, seat), seat)) for rank, seat in seats]
    config, kernels, cache_dtype, wanted = prepare(config, sites[0][1])
    try:
        needs = _needs(config, kernels.device, kernels.dtype, stored_bytes)
        each = [_of_rank(config, kernels, cache_dtype, wanted, needs, *place) for place in sites]
    finally:
        kernels.close()
    return min(each, key=lambda one: (one.limits.max_model_len, one.limits.num_blocks, one.limits.max_num_seqs))


class _Needs(NamedTuple):
    decoder_bytes: int  # of each rank
    tower_bytes: int = 0  # of a replica's first rank
    tower_token_bytes: int | None = None


def _needs(config: EngineConfig, device: torch.device, dtype: torch.dtype, stored_bytes: int) -> _Needs:
    """A vision tower is taken to be unquantised."""
    tower_bytes, token_bytes, head_bytes = 0, None, 0
    if config.vision is not None:
        from tokenmill.models.towers.tower import empty_tower  # imports transformers

        parts, token_bytes = empty_tower(config.vision)
        tower_bytes = dtype.itemsize * sum(
            each.numel() for part in parts.modules.values() for each in part.parameters()
        )
    if config.drafts_by_head:
        head_bytes = weight_bytes(replace(head_shape(config.model), vocab_size=0), dtype)  # the tables are the model's
    others = max(head_bytes, stored_bytes - tower_bytes - weight_bytes(config.model, dtype))
    own = sizing.resident_bytes(config, device, dtype) + others // num_ranks(config.args)
    return _Needs(own, tower_bytes, token_bytes)


def _of_rank(
    config: EngineConfig,
    kernels: Kernels,
    cache_dtype: torch.dtype,
    wanted: Limits,
    needs: _Needs,
    rank: int,
    site: Site,
) -> Forecast:
    sharing, pooler = num_sharing(site.seat, site.device), config.model.pooler
    needs = needs if rank == 0 else _Needs(needs.decoder_bytes)
    budget = sizing.MemoryBudget(config.args, site.device, sharing, Group())
    budget.for_weights = needs.decoder_bytes + needs.tower_bytes
    if config.vision is not None:
        budget.for_images = vision.work_bytes(config, kernels, wanted, needs.tower_token_bytes)
    limits, has_cache = wanted, pooler is None or pooler.encoder is None
    if has_cache:
        limits = sizing.fit_cache(config, wanted, _layouts(config, wanted, rank), kernels, cache_dtype, budget)
    dtype, free = str(kernels.dtype).removeprefix("torch."), sizing.free_bytes(site.device) // sharing
    return Forecast(limits, wanted, str(site.device), dtype, budget.for_weights, free, has_cache)


def _layouts(config: EngineConfig, limits: Limits, rank: int) -> list[CacheLayout]:
    model, num_shards = config.model, config.args.tensor_parallel_size
    stage, drafter = rank // num_shards, None
    if config.draft is not None:
        drafter = _outline(config.draft.model, range(config.draft.model.num_layers), 1)
    elif config.drafts_by_head:
        drafter = _outline(head_shape(model), range(1), num_shards)
    outline = _outline(model, stage_layers(model.num_layers, limits.num_stages, stage), num_shards)
    return sizing.cache_layouts(config, limits, stage, outline, drafter)


class _Outline(NamedTuple):
    """A shard's layers, with the sizes that their caches depend on and no values."""

    attention_specs: list[AttentionSpec]
    delta_specs: list[DeltaSpec]


def _outline(model: ModelConfig, layers: range, num_shards: int) -> _Outline:
    outline = _Outline([], [])
    for layer in layers:
        if (delta := model.recurrent) is not None and layer in delta.layers:
            heads = delta.num_key_heads // num_shards, delta.num_value_heads // num_shards
            blank = torch.empty(delta.convolution_width, 0)
            spec = DeltaSpec(*heads, delta.key_size, delta.value_size, blank, blank, blank, Norm(blank, 0.0))
            outline.delta_specs.append(spec)
        else:
            num_kv_heads, size = model.heads_of(layer)
            heads = model.num_heads // num_shards, max(num_kv_heads // num_shards, 1)
            outline.attention_specs.append(AttentionSpec(*heads, size, scale=1.0, window=model.windows[layer]))
    return outline
