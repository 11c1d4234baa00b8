"""Quantised tensors that hold all of a layer's experts: gpt-oss's MXFP4, and the FP8 of transformers 5."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from tokenmill.config.quantisation_scheme import MXFP4_GROUP, Scheme
from tokenmill.kernels.quantised import Quantised
from tokenmill.weights.quantised.stored import SCALE_DTYPES, Axis, unpack
from tokenmill.weights.window import StackShape


class Take(Protocol):
    def __call__(self, suffix: str, dtypes: Sequence[str], *sizes: int) -> Tensor:
        """[experts, *sizes], of the tensor whose name is the stack's and this suffix."""


def read_mxfp4(take: Take, shape: StackShape) -> Quantised:
    """Two E2M1 codes a byte, and for each 32 inputs a power of two, stored as its exponent plus 127."""
    groups = -(-shape.inputs // MXFP4_GROUP)
    blocks = take("_blocks", ["uint8"], shape.outputs, groups, MXFP4_GROUP // 2).flatten(2).flatten(0, 1)
    exponents = take("_scales", ["uint8"], shape.outputs, groups).flatten(0, 1)
    scales = (exponents.int() << 23).view(torch.float32)  # float32 has the same bias; 2^-127 becomes 0
    return Quantised("fp4", unpack(blocks, 4, Axis.whole(shape.inputs)), scales, MXFP4_GROUP)


def read_fp8(take: Take, shape: StackShape, scheme: Scheme) -> Quantised:
    """A scale for each block, or for each expert."""
    block_rows, group_size = (scheme.block_rows, scheme.group_size) if scheme.group_size else shape[1:]
    codes = take("", ["float8_e4m3fn"], shape.outputs, shape.inputs).view(torch.uint8).flatten(0, 1)
    blocks = take("_scale_inv", SCALE_DTYPES, -(-shape.outputs // block_rows), -(-shape.inputs // group_size))
    scales = blocks.float().repeat_interleave(block_rows, dim=1)[:, : shape.outputs].flatten(0, 1)
    return Quantised("fp8", codes, scales, group_size, fp8_inputs=scheme.fp8_inputs)
