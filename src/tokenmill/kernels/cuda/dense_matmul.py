"""Chooses, compiles and launches the versions of dense_matmul.cu."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.cuda.hopper import BOX_COLUMNS, tensor_map, wgmma_source
from tokenmill.kernels.cuda.sources import Finish, compile_kernel, read
from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending

ROWS = 128  # of the weight, to a block
ARGUMENT_TYPES = (None, None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int] * 3)
TOKEN_TILES_TOGETHER = 8


class Tiling(NamedTuple):
    """In capitals, these fields are macros of the source."""

    tokens: int
    parts: int
    stages: int
    burst: int

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (ROWS + self.tokens) * BOX_COLUMNS * 2
        return max(ring, self.tokens * (ROWS + 4) * 4) + 16 * self.stages


def suits(card: Card, x: Tensor, matrix: Matrix, ending: Ending) -> bool:
    if card.capability != 90 or matrix.encoding or matrix.inputs % 8 or matrix.outputs % (4 + 4 * matrix.gated):
        return False
    return card.deterministic or len(x) <= _most_tokens_to_beat_cublas(matrix, ending)


def _most_tokens_to_beat_cublas(matrix: Matrix, ending: Ending) -> int:
    if ending.activation is not None or matrix.inputs >= 8192:  # for either, cuBLAS needs a second kernel
        return 256
    if matrix.inputs < 4096:
        return 0
    return 64 if ending.wide else 128


def choose_tiling(card: Card, tokens: int, outputs: int, inputs: int) -> Tiling:
    row_tiles = -(-outputs // ROWS)
    # Whatever the number of tokens. Clusters of four would leave too many multiprocessors without a block.
    parts = max(min(card.multiprocessors // row_tiles, inputs // 1024, 3), 1)
    tokens_each = tokens / max(card.multiprocessors // (row_tiles * parts), 1)
    width = next((size for size in (32, 64, 96, 128, 192) if tokens_each <= size), 256)
    stages = min((card.shared_bytes - 1024) // ((ROWS + width) * BOX_COLUMNS * 2), 8 if inputs >= 2048 else 4)
    return Tiling(width, parts, stages, burst=2 if stages == 8 else 1)


def compile_version(card: Card, finish: Finish, tiling: Tiling, capability: int) -> bytes:
    source = read("hopper.cuh") + wgmma_source(tiling.tokens) + read("dense_matmul.cu")
    return compile_kernel(source, card, finish._asdict() | tiling._asdict(), capability)


@cache
def _load(card: Card, device: torch.device, finish: Finish, tiling: Tiling) -> nvrtc.Kernel:
    return nvrtc.Kernel(
        compile_version(card, finish, tiling, nvrtc.capability_of(device)),
        "matmul",
        ARGUMENT_TYPES,
        threads=288,
        shared_bytes=tiling.shared_bytes,
        dependent=card.has_dependent_launch,
        cluster=tiling.parts,
    )


def multiply(card: Card, x: Tensor, matrix: Matrix, ending: Ending) -> Tensor:
    y, tiling = ending.output(x, matrix), choose_tiling(card, len(x), matrix.outputs, matrix.inputs)
    token_tiles, row_tiles = -(-len(x) // tiling.tokens), -(-matrix.outputs // ROWS)
    together = min(token_tiles, TOKEN_TILES_TOGETHER)
    _load(card, x.device, Finish.of(x, matrix, ending), tiling).launch(
        (together * tiling.parts, row_tiles, -(-token_tiles // together)),
        tensor_map(x, tiling.tokens),
        tensor_map(matrix.data, ROWS // 2),
        0 if matrix.bias is None else matrix.bias.data_ptr(),
        *(y.data_ptr(), *y.shape, matrix.inputs),
    )
    return y
