"""Sorts a model's layers into groups that each have one window and one block table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from tokenmill.config.parallel import stage_layers
from tokenmill.plan import Limits

TABLE_COST = 0.5  # the host's work for one more group, as the layers of memory that are worth as much


def grouped(limits: Limits, windows: Sequence[int | None], *, with_draft_model: bool) -> Limits:
    """For layers with these windows. Every page is as large as the largest group needs, so groups should be alike.

    A draft model catches up from a request's first token, so its layers need a group that keeps every token. They
    have a part in every page, of which they would use even fewer if there were several such groups.
    """
    windows = [window if window and window < limits.max_model_len else None for window in windows]
    if not any(windows):
        return limits
    choices = [_in_groups_of(size, limits, windows) for size in range(len(windows), 0, -1)]
    if with_draft_model:
        choices = [choice for choice in choices if choice.windows.count(None) == 1]
    return min([limits, *choices], key=lambda choice: _cost(choice, windows))


def _in_groups_of(size: int, limits: Limits, windows: list[int | None]) -> Limits:
    """Like layers are dealt to their groups in turn, so that each stage of a pipeline has its share of every group."""
    of_groups: list[int | None] = []
    of_layers = [0] * len(windows)
    for window in sorted(set(windows), key=lambda window: window or 0):
        layers = [layer for layer, each in enumerate(windows) if each == window]
        count = -(-len(layers) // size)
        for turn, layer in enumerate(layers):
            of_layers[layer] = len(of_groups) + turn % count
        of_groups += [window] * count
    return replace(limits, windows=tuple(of_groups), layer_groups=tuple(of_layers))


def _cost(limits: Limits, windows: list[int | None]) -> float:
    """The memory that a token takes within the windows and behind them, each against the least that it could."""
    num_layers, num_stages = len(windows), limits.num_stages
    stages = [stage_layers(num_layers, num_stages, stage) for stage in range(num_stages)]
    page = num_stages * max(count for layers in stages for count in Counter(limits.groups_of(layers)).values())
    within = limits.num_groups * (page + TABLE_COST) / num_layers
    return within + limits.windows.count(None) * page / max(windows.count(None), 1)
