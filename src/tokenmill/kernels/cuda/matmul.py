"""Chooses, compiles and launches the versions of matmul.cu."""

import ctypes
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.kernels.triton.card import Card

MAX_TOKENS = 16
STEP = 128  # inputs to a ring slot
ARGUMENT_TYPES = (*[ctypes.c_void_p] * 5, ctypes.c_int, ctypes.c_float)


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


def choose_tiling(card: Card, version: Version) -> Tiling:
    steps = -(-version.inputs // STEP)
    is_large = version.outputs * version.inputs >= 50_000_000
    warps = min(8 if is_large or steps <= 24 else 4, steps)
    tiling = Tiling(1, warps, min(3, -(-steps // warps)))
    while shared_bytes(version, tiling) > card.shared_bytes // 2 and tiling.depth > 1:  # two blocks to a multiprocessor
        tiling = tiling._replace(depth=tiling.depth - 1)
    return tiling


def shared_bytes(version: Version, tiling: Tiling) -> int:
    """The rings. The sums that later take their place are smaller."""
    return tiling.warps * tiling.depth * (16 * tiling.tiles + version.norm) * STEP * 2


def compile_version(card: Card, version: Version, capability: int) -> bytes:
    macros = version._asdict() | choose_tiling(card, version)._asdict() | {"dependent": card.has_dependent_launch}
    source = files(__package__).joinpath("matmul.cu").read_text()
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


def linear(
    card: Card, x: Tensor, matrix: Matrix, y: Tensor, norm: Norm | None, activation: Activation | None, residual: bool
) -> Tensor:
    """Writes or adds to y. `norm` must be an RMSNorm with no bias."""
    version = Version(
        matrix.outputs,
        matrix.inputs,
        octets=-(-len(x) // 8),
        bf16=x.dtype == torch.bfloat16,
        norm=norm is not None,
        bias=matrix.bias is not None,
        activation=activation or "identity",
        gated=matrix.gated,
        residual=residual,
        float_out=y.dtype == torch.float32,
    )
    tensors = (x, matrix.data, norm.gain if norm else None, matrix.bias, y)
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    _load(card, x.device, version).launch(*addresses, len(x), norm.eps if norm else 0.0)
    return y
