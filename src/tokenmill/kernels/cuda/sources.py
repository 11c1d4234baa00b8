"""Puts a kernel's source together with the headers and macros that all of them have."""

from collections.abc import Mapping
from importlib.resources import files
from typing import NamedTuple

import torch
from torch import Tensor

from tokenmill.kernels.cuda import nvrtc
from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending


class Finish(NamedTuple):
    """What a matmul does with its sums. In capitals, these fields are macros of the source."""

    bf16: bool
    bias: bool = False
    activation: str = "identity"
    gated: bool = False
    residual: bool = False
    float_out: bool = False

    @classmethod
    def of(cls, x: Tensor, matrix: Matrix, ending: Ending) -> "Finish":
        bf16, has_bias, has_residual = x.dtype == torch.bfloat16, matrix.bias is not None, ending.residual is not None
        return cls(bf16, has_bias, ending.activation or "identity", matrix.gated, has_residual, ending.wide)


def read(*names: str) -> str:
    return "".join(files(__package__).joinpath(name).read_text() for name in names)


def compile_kernel(source: str, card: Card, settings: Mapping[str, object], capability: int) -> bytes:
    macros = {**settings, "dependent": card.has_dependent_launch}
    definitions = {name.upper(): int(value) if isinstance(value, bool) else value for name, value in macros.items()}
    return nvrtc.compile_cubin(read("halves.cuh", "copies.cuh", "activations.cuh") + source, definitions, capability)
