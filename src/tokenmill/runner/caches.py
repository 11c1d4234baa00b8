"""Which memory each layer keeps its keys and values in, or its states.

A *sheet* is a share of every page: room for one layer, or for several narrower ones side by side. A page serves one
group at a time, so layers of different groups use the same sheets.
"""

from collections import Counter
from typing import NamedTuple, Protocol

import torch

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, DeltaSpec, KVCache, States
from tokenmill.plan import Copies, Limits
from tokenmill.runner.copies import copy_rows


class Layers(Protocol):
    """What a layout reads of a Decoder."""

    @property
    def attention_specs(self) -> list[AttentionSpec]: ...

    @property
    def delta_specs(self) -> list[DeltaSpec]: ...


class _Sheet(NamedTuple):
    width: int  # of a token's keys
    number: int  # among those of its width


class _Place(NamedTuple):
    """To the kernels, a layer's part of page p is block p * stride of a cache that begins `offset` blocks in."""

    spec: AttentionSpec
    sheet: _Sheet
    stride: int
    offset: int


class CacheLayout:
    """Of the layers that one rank holds."""

    def __init__(self, model: Layers, config: ModelConfig, limits: Limits, first_layer: int = 0) -> None:
        attending, recurring = model.attention_specs, model.delta_specs
        layers = range(first_layer, first_layer + len(attending) + len(recurring))
        self._first_layer, self._num_pages = first_layer, limits.num_pages
        self.groups = limits.groups_of(layers)
        self._owners = [config.cache_owners[layer] if config.cache_owners else layer for layer in layers]
        recurrent = [layer for layer in layers if config.recurrent and layer in config.recurrent.layers]
        self._deltas = dict(zip(recurrent, recurring, strict=True))
        self._places: dict[int, _Place] = {}
        taken: Counter[tuple[int, int]] = Counter()
        for layer, spec in zip([layer for layer in layers if layer not in recurrent], attending, strict=True):
            group = self.groups[layer - first_layer]
            assert limits.windows[group] in (None, spec.window)
            if self._owners[layer - first_layer] == layer:
                stride = limits.strides[group] if limits.strides else 1
                width = stride * spec.num_kv_heads * spec.head_size
                number, offset = divmod(taken[group, width], stride)
                taken[group, width] += 1
                self._places[layer] = _Place(spec, _Sheet(width, number), stride, offset)

    def page_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        sheets = {place.sheet for place in self._places.values()}
        return block_size * sum(2 * sheet.width for sheet in sheets) * dtype.itemsize

    def slot_bytes(self, state_dtype: torch.dtype, activation_dtype: torch.dtype) -> int:
        specs = self._deltas.values()
        matrices = sum(spec.num_value_heads * spec.key_size * spec.value_size for spec in specs)
        tails = sum(spec.num_value_heads * (len(spec.convolution) - 1) * spec.head_channels for spec in specs)
        return matrices * state_dtype.itemsize + tails * activation_dtype.itemsize

    def allocate(self, limits: Limits, kernels: Kernels, dtype: torch.dtype) -> list[KVCache | States]:
        """One for each layer."""
        memory: dict[int, KVCache | States] = {
            layer: kernels.allocate_states(spec, limits.num_state_slots, getattr(torch, limits.state_dtype))
            for layer, spec in self._deltas.items()
        }
        sheets: dict[_Sheet, KVCache] = {}
        shapes: dict[tuple[int, int], KVCache] = {}  # one block of each
        for layer, (spec, sheet, stride, offset) in self._places.items():
            if sheet not in sheets:
                sheets[sheet] = kernels.allocate_cache(spec, limits.num_pages * stride, limits.block_size, dtype)
            if (heads := (spec.num_kv_heads, spec.head_size)) not in shapes:
                shapes[heads] = kernels.allocate_cache(spec, 1, limits.block_size, dtype)
            memory[layer] = _viewed(sheets[sheet], shapes[heads], offset)
        return [memory[owner] for owner in self._owners]

    def copy(self, copies: Copies, caches: list[KVCache | States]) -> None:
        """Within what `allocate` gave. A layer at the start of a sheet sees all of it."""
        first = self._first_layer
        sheets = {place.sheet: caches[layer - first] for layer, place in self._places.items() if place.offset == 0}
        copy_rows([each.view(self._num_pages, -1) for sheet in sheets.values() for each in sheet[:2]], copies.pages)
        copy_rows([each for layer in self._deltas for each in caches[layer - first][:2]], copies.state_slots)


def _viewed(sheet: KVCache, like: KVCache, first_block: int) -> KVCache:
    keys, values = sheet.keys.view(-1, *like.keys.shape[1:]), sheet.values.view(-1, *like.values.shape[1:])
    return KVCache(keys[first_block:], values[first_block:], sheet.block_size)
