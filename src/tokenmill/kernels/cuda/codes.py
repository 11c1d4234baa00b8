"""What the matmuls that read codes know about a matrix."""

from typing import NamedTuple

import torch

from tokenmill.kernels.operands import Matrix
from tokenmill.kernels.quantised import BITS
from tokenmill.kernels.reference.quantised import STEP

__all__ = ["STEP", "Codes", "addresses"]


class Codes(NamedTuple):
    """In capitals, these fields are the macros that codes.cuh explains."""

    bf16: bool
    bits: int = 16
    floats: bool = True
    groups: int = 0
    zeros: bool = False

    @classmethod
    def of(cls, matrix: Matrix, dtype: torch.dtype) -> "Codes":
        encoding, bf16 = matrix.encoding, dtype == torch.bfloat16
        if encoding is None:
            return cls(bf16)
        groups = 0 if encoding.scales is None else STEP // encoding.group_size
        return cls(bf16, BITS[encoding.code], encoding.code in ("fp4", "fp8"), groups, encoding.zeros is not None)

    @property
    def step_bytes(self) -> int:
        """Of one row, with its scales and zero points."""
        return STEP * self.bits // 8 + 2 * self.groups * (1 + self.zeros)


def addresses(matrix: Matrix) -> list[int]:
    """Of the weights, scales, zero points and rows' scales."""
    encoding = matrix.encoding
    tables = (encoding.scales, encoding.zeros, encoding.row_scales) if encoding else (None,) * 3
    return [0 if tensor is None else tensor.data_ptr() for tensor in (matrix.data, *tables)]
