"""Which memory each layer keeps its keys and values in.

A *sheet* is one layer's share of every page. A page serves one group at a time, so layers of different groups use
the same sheets.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, KVCache
from tokenmill.plan import Limits


class _Sheet(NamedTuple):
    num_kv_heads: int
    head_size: int
    number: int  # among those of its shape


def page_bytes(specs: Sequence[AttentionSpec], groups: Sequence[int], block_size: int, dtype: torch.dtype) -> int:
    numbers = sum(2 * sheet.num_kv_heads * sheet.head_size for sheet in set(_sheets(specs, groups)))
    return block_size * numbers * dtype.itemsize


def allocate_caches(
    specs: Sequence[AttentionSpec], groups: Sequence[int], limits: Limits, kernels: Kernels, dtype: torch.dtype
) -> list[KVCache]:
    """One for each layer."""
    assert all(limits.windows[group] in (None, spec.window) for spec, group in zip(specs, groups, strict=True))
    sheets = _sheets(specs, groups)
    caches = {
        sheet: kernels.allocate_cache(spec, limits.num_pages, limits.block_size, dtype)
        for sheet, spec in dict(zip(sheets, specs, strict=True)).items()
    }
    return [caches[sheet] for sheet in sheets]


def _sheets(specs: Sequence[AttentionSpec], groups: Sequence[int]) -> list[_Sheet]:
    taken: Counter[tuple[int, ...]] = Counter()
    sheets = []
    for spec, group in zip(specs, groups, strict=True):
        shape = spec.num_kv_heads, spec.head_size
        sheets.append(_Sheet(*shape, taken[(group, *shape)]))
        taken[(group, *shape)] += 1
    return sheets
