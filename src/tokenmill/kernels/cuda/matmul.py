"""Chooses, compiles and launches the versions of matmul.cu."""

import ctypes
from functools import cache
from importlib.resources import files
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.kernels.quantised import BITS, Code
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending

MAX_TOKENS = 16
STEP = 128  # inputs to a ring slot
SOURCES = ("halves.cuh", "codes.cuh", "matmul.cu")  # joined in this order
ARGUMENT_TYPES = (*[ctypes.c_void_p] * 8, ctypes.c_int, ctypes.c_float)


class Tiling(NamedTuple):
    tiles: int
    warps: int  # fixes the order of summation, so it must not depend on the number of tokens
    depth: int


class Version(NamedTuple):
    """In capitals, these fields and the tiling's are the source's macros."""

    outputs: int
    inputs: int
    octets: int
    bf16: bool
    norm: bool
    bias: bool
    activation: str
    gated: bool
    residual: bool
    float_out: bool
    code: Code | Literal["plain"]
    groups: int  # of scales in a step; 0 if there are none
    zeros: bool


def choose_tiling(card: Card, version: Version) -> Tiling:
    steps = -(-version.inputs // STEP)
    if version.code == "plain":
        is_large = version.outputs * version.inputs >= 50_000_000
        tiles, warps, depth = 1, 8 if is_large or steps <= 24 else 4, 3
    else:
        tiles, warps, depth = 2 if version.outputs >= 32 * card.multiprocessors else 1, 8, 4
    warps = min(warps, steps)
    tiling = Tiling(tiles, warps, min(depth, -(-steps // warps)))
    while shared_bytes(version, tiling) > card.shared_bytes // 2 and tiling.depth > 1:  # two blocks to a multiprocessor
        tiling = tiling._replace(depth=tiling.depth - 1)
    return tiling


def shared_bytes(version: Version, tiling: Tiling) -> int:
    """The rings, or the sums that later take their place."""
    bits = 16 if version.code == "plain" else BITS[version.code]
    tile = 16 * (STEP * bits // 8 + 2 * version.groups * (1 + version.zeros))
    ring = tiling.depth * (tiling.tiles * tile + version.norm * STEP * 2)
    return tiling.warps * max(ring, 4 * 8 * version.octets * (16 * tiling.tiles + 4))


def compile_version(card: Card, version: Version, capability: int) -> bytes:
    macros = version._asdict() | choose_tiling(card, version)._asdict() | {"dependent": card.has_dependent_launch}
    if version.code != "plain":
        macros["code"] = f"{version.code}_code"  # CUDA has a type called int4
    source = "".join(files(__package__).joinpath(name).read_text() for name in SOURCES)
    definitions = {name.upper(): int(value) if isinstance(value, bool) else value for name, value in macros.items()}
    return nvrtc.compile_cubin(source, definitions, capability)


@cache
def _load(card: Card, device: torch.device, version: Version) -> nvrtc.Kernel:  # a kernel belongs to its device
    tiling = choose_tiling(card, version)
    major, minor = torch.cuda.get_device_capability(device)  # the real one, even where tests pose as an older card
    return nvrtc.Kernel(
        compile_version(card, version, 10 * major + minor),
        "matmul",
        ARGUMENT_TYPES,
        blocks=-(-version.outputs // (16 * tiling.tiles)),
        threads=32 * tiling.warps,
        shared_bytes=shared_bytes(version, tiling),
        dependent=card.has_dependent_launch,
    )


def suits(x: Tensor, matrix: Matrix) -> bool:
    """Rows of x, and the scales of neighbouring outputs, are read 16 bytes at a time."""
    has_scales = matrix.encoding is not None and matrix.encoding.scales is not None
    return len(x) <= MAX_TOKENS and x.shape[1] % 8 == 0 and not (has_scales and matrix.outputs % (8 + 8 * matrix.gated))


def version_for(x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Version:
    encoding = matrix.encoding
    return Version(
        matrix.outputs,
        matrix.inputs,
        octets=-(-len(x) // 8),
        bf16=x.dtype == torch.bfloat16,
        norm=norm is not None,
        bias=matrix.bias is not None,
        activation=ending.activation or "identity",
        gated=matrix.gated,
        residual=ending.residual is not None,
        float_out=ending.wide,
        code=encoding.code if encoding else "plain",
        groups=STEP // encoding.group_size if encoding and encoding.scales is not None else 0,
        zeros=encoding is not None and encoding.zeros is not None,
    )


def multiply(card: Card, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Tensor:
    """`norm` must be an RMSNorm with no bias."""
    y, encoding = ending.output(x, matrix), matrix.encoding
    scales = (encoding.scales, encoding.zeros, encoding.row_scales) if encoding else (None,) * 3
    tensors = (x, matrix.data, *scales, norm.gain if norm else None, matrix.bias, y)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    _load(card, x.device, version_for(x, matrix, norm, ending)).launch(*addresses, len(x), norm.eps if norm else 0.0)
    return y
