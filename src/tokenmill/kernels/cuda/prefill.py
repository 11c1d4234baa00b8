"""Compiles and launches the versions of prefill.cu."""

import ctypes
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.cuda.hopper import NO_MAP, tensor_map, wgmma_source
from tokenmill.kernels.cuda.sources import compile_kernel, read
from tokenmill.kernels.operands import AttentionSpec, Batch, KVCache
from tokenmill.kernels.triton.attention.cache import mantissa_of, scales_of
from tokenmill.kernels.triton.attention.softmax import LOG2_E
from tokenmill.kernels.triton.attention.work import Queries, tile_work
from tokenmill.kernels.triton.card import Card

ROWS, TILE, STAGES = 128, 128, 3
MIN_TILES_PER_MULTIPROCESSOR = 2  # with fewer, Triton's kernel fills the card better, by cutting the keys into parts
ARGUMENT_TYPES = (None, None, *[ctypes.c_void_p] * 9, ctypes.c_int, ctypes.c_float, ctypes.c_float)


class Version(NamedTuple):
    """In capitals, these fields are macros of the source."""

    bf16_heads: bool
    kv_heads: int
    group: int
    size: int
    block: int
    mantissa: int = 0

    @property
    def box(self) -> int:
        return math.gcd(self.block, TILE)


def suits(card: Card, tokens: int, spec: AttentionSpec) -> bool:
    is_plain = (
        spec.causal
        and not spec.looks_ahead
        and spec.window is None
        and spec.soft_cap is None
        and spec.head_size in (64, 128)
    )
    is_long = tokens * spec.num_heads >= MIN_TILES_PER_MULTIPROCESSOR * ROWS * card.multiprocessors
    return card.capability == 90 and is_plain and is_long


def compile_version(card: Card, version: Version, capability: int) -> bytes:
    source = read("hopper.cuh") + "".join(map(wgmma_source, sorted({TILE, version.size}))) + read("prefill.cu")
    derived = {"box": version.box, "stages": STAGES, "bf16": version.bf16_heads and not version.mantissa}
    return compile_kernel(source, card, version._asdict() | derived, capability)


@cache
def _load(card: Card, device: torch.device, version: Version) -> nvrtc.Kernel:
    return nvrtc.Kernel(
        compile_version(card, version, nvrtc.capability_of(device)),
        "prefill",
        ARGUMENT_TYPES,
        threads=384,
        shared_bytes=2 * STAGES * (TILE * version.size * 2 + 16),
        dependent=card.has_dependent_launch,
    )


def attend_runs(card: Card, queries: Tensor, runs: Queries, spec: AttentionSpec, cache: KVCache, batch: Batch) -> None:
    key = ("whole tiles", spec.group)
    if key not in batch.memo:
        batch.memo[key] = tile_work(card, runs, len(queries), 1, GROUP=spec.group, ROWS=ROWS, WINDOW=0, COUNTERS=1)
    items = batch.memo[key].items
    version = Version(
        queries.dtype == torch.bfloat16,
        spec.num_kv_heads,
        spec.group,
        spec.head_size,
        cache.block_size,
        mantissa_of(cache),
    )
    key_scale, value_scale = scales_of(spec, cache)
    tensors = (queries, items, runs.starts, runs.context_lengths, runs.table_starts, batch.block_table)
    _load(card, queries.device, version).launch(
        (card.multiprocessors, 1, 1),
        *(NO_MAP if cache.is_fp8 else tensor_map(part, version.box) for part in (cache.keys, cache.values)),
        *(tensor.data_ptr() for tensor in (cache.keys, cache.values, *tensors)),
        0 if spec.sinks is None else spec.sinks.data_ptr(),
        *(len(items), spec.scale * LOG2_E * key_scale, value_scale),
    )
