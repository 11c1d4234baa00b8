"""Chooses, compiles and launches the versions of batch_matmul.cu."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.cuda.codes import STEP, Codes, addresses
from tokenmill.kernels.cuda.sources import compile_kernel, read
from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending, end

MAX_TOKENS = 1024  # with more, unpacking the matrix for the moment costs less than cuBLAS then gains
ARGUMENT_TYPES = (*[ctypes.c_void_p] * 6, *[ctypes.c_int] * 3)


class Tiling(NamedTuple):
    """In capitals, these fields are macros of the source."""

    warps: int
    tiles: int
    tokens: int
    stages: int
    wgmma: bool

    @property
    def rows(self) -> int:
        return 16 * self.tiles * self.warps


def suits(card: Card, x: Tensor, matrix: Matrix) -> bool:
    fits = matrix.encoding is not None and matrix.inputs % 8 == matrix.outputs % 8 == 0
    return fits and (card.deterministic or len(x) <= MAX_TOKENS)


def choose_tiling(card: Card, codes: Codes, tokens: int, outputs: int, inputs: int) -> tuple[Tiling, int]:
    """And into how many parts to cut the inputs, so that a narrow product has a block for every multiprocessor."""
    steps = inputs // STEP
    if card.deterministic:  # wgmma for every step or for none
        tokens = max(tokens, 64)

    def blocks(tiling: Tiling) -> int:
        return -(-tokens // tiling.tokens) * -(-outputs // tiling.rows)

    if tokens <= 64 or card.capability != 90:
        tiling = Tiling(4, 2, 64 if tokens > 32 else 32, 4, card.capability == 90 and tokens > 32)
    elif 128 < tokens <= 192:
        tiling = Tiling(8, 1, 192, 3, True)
    else:
        tiling = Tiling(8, 2, 128, 4, True)
        if blocks(tiling) * min(max(steps // 16, 1), 4) < 0.8 * card.multiprocessors:
            tiling = tiling._replace(tiles=1)
    while shared_bytes(codes, tiling) > card.shared_bytes:
        tiling = tiling._replace(stages=tiling.stages - 1)
    if card.deterministic:
        return tiling, max(min(card.multiprocessors // -(-outputs // 128), steps // 32, 4), 1)
    places = card.multiprocessors * min(card.shared_bytes // shared_bytes(codes, tiling), 2)
    return tiling, max(min(places // blocks(tiling), steps // 8, 8), 1)


def shared_bytes(codes: Codes, tiling: Tiling) -> int:
    stage = tiling.tokens * STEP * 2 + tiling.rows * (codes.step_bytes + 16)
    return tiling.stages * (stage + -stage % 1024)


def compile_version(card: Card, codes: Codes, tiling: Tiling, float_out: bool, capability: int) -> bytes:
    settings = codes._asdict() | tiling._asdict() | {"float_out": float_out}
    return compile_kernel(read("codes.cuh", "batch_matmul.cu"), card, settings, capability)


@cache
def _load(card: Card, device: torch.device, codes: Codes, tiling: Tiling, float_out: bool) -> nvrtc.Kernel:
    return nvrtc.Kernel(
        compile_version(card, codes, tiling, float_out, nvrtc.capability_of(device)),
        "matmul",
        ARGUMENT_TYPES,
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes(codes, tiling),
        dependent=card.has_dependent_launch,
    )


def multiply(card: Card, x: Tensor, matrix: Matrix, ending: Ending) -> Tensor:
    codes, sizes = Codes.of(matrix, x.dtype), (len(x), matrix.outputs, matrix.inputs)
    tiling, parts = choose_tiling(card, codes, *sizes)
    float_out = parts > 1 or ending.wide
    y = x.new_empty(len(x), parts, matrix.outputs, dtype=torch.float32 if float_out else x.dtype)
    grid = (-(-len(x) // tiling.tokens), -(-matrix.outputs // tiling.rows), parts)
    _load(card, x.device, codes, tiling, float_out).launch(grid, x.data_ptr(), *addresses(matrix), y.data_ptr(), *sizes)
    if parts == 1 and matrix.bias is None and ending.activation is None and ending.residual is None:
        return y[:, 0]
    return end(card, y, matrix, ending, ending.output(x, matrix))
