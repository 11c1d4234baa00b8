"""Sorts a model's layers into groups that each have one window and one block table."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenmill.config.model import ModelConfig
from tokenmill.config.parallel import stage_layers
from tokenmill.plan import Limits

TABLE_COST = 0.5  # the host's work for one more group, as the layers of memory that are worth as much


class _Kind(NamedTuple):
    window: int | None
    stride: int  # how many such layers fit side by side in a sheet, as runner/caches.py has it


def key_widths(model: ModelConfig, num_shards: int) -> list[int]:
    """Of a token's keys in each layer of a shard; 0 where a layer stores none."""
    widths = []
    for layer in range(len(model.windows)):
        num_heads, head_size = model.heads_of(layer)
        is_recurrent = model.recurrent is not None and layer in model.recurrent.layers
        borrows = bool(model.cache_owners) and model.cache_owners[layer] != layer
        widths.append(0 if is_recurrent or borrows else max(num_heads // num_shards, 1) * head_size)
    return widths


def grouped(
    limits: Limits,
    windows: Sequence[int | None],
    *,
    with_draft_model: bool,
    widths: Sequence[int] = (),
    owners: Sequence[int] = (),
) -> Limits:
    """For layers with these windows. Every page is as large as the largest group needs, so groups should be alike:
    one of narrow layers has more of them. A layer that reads the cache of another, its owner, is in that one's group.

    A draft model catches up from a request's first token, so its layers need a group that keeps every token. They
    have a part in every page, of which they would use even fewer if there were several such groups.
    """
    windows = [window if window and window < limits.max_model_len else None for window in windows]
    if not any(windows):
        return limits
    widths = widths or [1] * len(windows)
    sheet = math.lcm(*filter(None, widths))
    kinds = {layer: _Kind(windows[layer], sheet // width) for layer, width in enumerate(widths) if width}
    owners = owners or range(len(windows))
    choices = [_in_groups_of(size, limits, kinds, owners) for size in range(len(kinds), 0, -1)]
    if with_draft_model:
        choices = [choice for choice in choices if choice.windows.count(None) == 1]
    return min([limits, *choices], key=lambda choice: _cost(choice, kinds, len(windows)))


def _in_groups_of(num_sheets: int, limits: Limits, kinds: dict[int, _Kind], owners: Sequence[int]) -> Limits:
    """Like layers are dealt to their groups in turn, so that each stage of a pipeline has its share of every group."""
    of_groups: list[_Kind] = []
    of_layers = [0] * len(owners)
    for kind in sorted(set(kinds.values()), key=lambda kind: (kind.window or 0, kind.stride)):
        layers = [layer for layer, each in kinds.items() if each == kind]
        count = -(-len(layers) // (num_sheets * kind.stride))
        for turn, layer in enumerate(layers):
            of_layers[layer] = len(of_groups) + turn % count
        of_groups += [kind] * count
    windows, strides = zip(*of_groups, strict=True)
    layer_groups = tuple(of_layers[owner] for owner in owners)
    return replace(limits, windows=windows, layer_groups=layer_groups, strides=strides if max(strides) > 1 else ())


def _cost(limits: Limits, kinds: dict[int, _Kind], num_layers: int) -> float:
    """The memory that a token takes within the windows and behind them, each against the least that it could."""
    groups, num_stages = limits.groups_of(range(num_layers)), limits.num_stages

    def num_sheets(layers: range) -> float:
        if not limits.layer_groups:  # in one group, each layer has a sheet of its own width
            return sum(1 / kinds[layer].stride for layer in layers if layer in kinds)
        counts = Counter((groups[layer], kinds[layer].stride) for layer in layers if layer in kinds)
        return max((-(-count // stride) for (_, stride), count in counts.items()), default=0)

    page = num_stages * max(num_sheets(stage_layers(num_layers, num_stages, stage)) for stage in range(num_stages))
    within = limits.num_groups * (page + TABLE_COST) / sum(1 / kind.stride for kind in kinds.values())
    least_behind = sum(1 / kind.stride for kind in kinds.values() if kind.window is None)
    return within + limits.windows.count(None) * page / (least_behind or 1)
