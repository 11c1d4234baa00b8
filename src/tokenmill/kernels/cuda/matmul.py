"""Chooses, compiles and launches the versions of matmul.cu."""

import ctypes
import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.cuda.codes import STEP, Codes, addresses
from tokenmill.kernels.cuda.sources import Finish, compile_kernel, read
from tokenmill.kernels.operands import Experts, Matrix, Norm
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending

MAX_TOKENS = 16
MAX_TOKENS_ON_PLAIN_EXPERTS = 2  # with more, Triton's grouped matmul is faster, unless it has to decode the weights
SHARE_BYTES = 16  # of shared memory, in experts.cuh
ARGUMENT_TYPES = (*[ctypes.c_void_p] * 9, ctypes.c_int, ctypes.c_float)


class Tiling(NamedTuple):
    tiles: int
    warps: int
    depth: int
    ahead: int = 0


class Version(NamedTuple):
    """In capitals, these fields and the tiling's are the source's macros."""

    codes: Codes
    outputs: int
    inputs: int
    octets: int
    norm: bool
    finish: Finish
    experts: int = 0
    chosen: int = 0


def choose_tiling(card: Card, version: Version) -> Tiling:
    steps, tiles_each = -(-version.inputs // STEP), version.outputs / 16 / card.multiprocessors
    room = card.shared_bytes // 2  # two blocks to a multiprocessor
    tiles_each *= version.chosen or 1
    if version.experts and version.codes.bits == 16:
        tiles, warps, depth = 2, min(-(-steps // 2), 4), 2 if steps <= 16 else 3
    elif version.codes.bits == 16:
        is_large = version.outputs * version.inputs >= 50_000_000
        tiles, warps, depth = 1, 8 if is_large or steps <= 24 else 4, 3
    elif tiles_each <= 2:  # one block to a multiprocessor, with as many warps as it can have
        tiles, warps, depth, room = math.ceil(tiles_each), 16, 2, card.shared_bytes - SHARE_BYTES
    elif tiles_each >= 8 and version.codes.bits == 4 and steps >= 4:  # more tiles share the work on x
        tiles, warps, depth = 2 * version.octets, 4, 2
    else:
        tiles, warps, depth = 2, 8, 2
    warps = min(warps, steps)
    tiling = Tiling(tiles, warps, min(depth, -(-steps // warps)), ahead=1024 if warps == 16 else 0)
    while shared_bytes(version, tiling) > room and tiling.tiles * tiling.depth > 1:
        tiling = (
            tiling._replace(tiles=tiling.tiles // 2) if tiling.tiles > 1 else tiling._replace(depth=tiling.depth - 1)
        )
    return tiling


def shared_bytes(version: Version, tiling: Tiling) -> int:
    """The rings, or the sums that later take their place."""
    ring = tiling.depth * (tiling.tiles * 16 * version.codes.step_bytes + version.norm * STEP * 2)
    return tiling.warps * max(ring, 4 * 8 * version.octets * (16 * tiling.tiles + 4))


def compile_version(card: Card, version: Version, capability: int) -> bytes:
    settings = version._asdict() | choose_tiling(card, version)._asdict()
    settings |= settings.pop("codes")._asdict() | settings.pop("finish")._asdict()
    return compile_kernel(read("codes.cuh", "experts.cuh", "matmul.cu"), card, settings, capability)


@cache
def _load(card: Card, device: torch.device, version: Version) -> tuple[nvrtc.Kernel, int]:
    """A kernel, which belongs to its device, and its number of blocks."""
    tiling = choose_tiling(card, version)
    kernel = nvrtc.Kernel(
        compile_version(card, version, nvrtc.capability_of(device)),
        "matmul",
        ARGUMENT_TYPES,
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes(version, tiling),
        dependent=card.has_dependent_launch,
    )
    return kernel, -(-version.outputs // (16 * tiling.tiles))


def suits(card: Card, x: Tensor, matrix: Matrix, num_experts: int = 1) -> bool:
    """Rows of x, and the scales of neighbouring outputs, are read 16 bytes at a time."""
    has_scales = matrix.encoding is not None and matrix.encoding.scales is not None
    fits = matrix.inputs % 8 == 0 and not (has_scales and matrix.outputs // num_experts % (8 + 8 * matrix.gated))
    return fits and len(x) <= MAX_TOKENS and not card.deterministic


def suits_experts(card: Card, x: Tensor, experts: Experts, *, are_plain: bool) -> bool:
    is_few = len(x) <= MAX_TOKENS_ON_PLAIN_EXPERTS or not are_plain
    return is_few and all(suits(card, x, stack, experts.count) for stack in (experts.up, experts.down))


def version_for(x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Version:
    return Version(
        Codes.of(matrix, x.dtype),
        matrix.outputs,
        matrix.inputs,
        octets=-(-len(x) // 8),
        norm=norm is not None,
        finish=Finish.of(x, matrix, ending),
    )


def multiply(card: Card, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Tensor:
    """`norm` must be an RMSNorm with no bias."""
    y = ending.output(x, matrix)
    _launch(card, version_for(x, matrix, norm, ending), 1, x, matrix, norm, y, None)
    return y


def multiply_experts(card: Card, x: Tensor, experts: Experts, norm: Norm | None, chosen: Tensor) -> Tensor:
    """Each pair's result, unweighted."""
    for stack, ending in (experts.up, Ending(experts.activation)), (experts.down, Ending()):
        version = version_for(x[: len(chosen)], stack, norm, ending)._replace(
            outputs=stack.outputs // experts.count, experts=experts.count, chosen=experts.num_chosen
        )
        y = x.new_empty(chosen.numel(), version.outputs // (1 + stack.gated))
        _launch(card, version, min(experts.count, len(y)), x, stack, norm, y, chosen)
        x, norm = y, None
    return x


def _launch(
    card: Card,
    version: Version,
    layers: int,
    x: Tensor,
    matrix: Matrix,
    norm: Norm | None,
    y: Tensor,
    chosen: Tensor | None,
) -> None:
    others = [
        0 if tensor is None else tensor.data_ptr() for tensor in (norm.gain if norm else None, matrix.bias, y, chosen)
    ]
    tokens, eps = len(x if chosen is None else chosen), norm.eps if norm else 0.0
    kernel, blocks = _load(card, x.device, version)
    kernel.launch((blocks, layers, 1), x.data_ptr(), *addresses(matrix), *others, tokens, eps)
