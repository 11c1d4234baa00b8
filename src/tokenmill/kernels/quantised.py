"""A quantised matrix in the one form into which every checkpoint format is read, and from which every device packs."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tokenmill.errors import ModelError

Code = Literal["int4", "int8", "fp4", "fp8"]  # unsigned integers; E2M1; E4M3 with no infinity
BITS: dict[Code, int] = {"int4": 4, "int8": 8, "fp4": 4, "fp8": 8}
MIDPOINT: dict[Code, int] = {"int4": 8, "int8": 128, "fp4": 0, "fp8": 0}  # the zero point of a symmetric matrix
SMALLEST_GROUP, LARGEST_GROUP = 16, 128  # of what the kernels take

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Quantised:
    """weight[n, order[k]] = (value of codes[n, k] - zeros[n, g]) * scales[n, g], where g = k // group_size.

    It takes a byte for every code, so it lives only until its matrix is packed. Its tensors share one device, and
    need not be contiguous.

    Columns count in the order of `codes`, in which groups lie together. Where only some columns of a matrix are kept,
    `order` is that slice of the whole order: it still numbers the whole matrix's inputs, so the whole input is needed
    to select from, and `dequantised` does not apply.
    """

    code: Code
    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [outputs, groups], of either sign
    group_size: int  # a multiple of SMALLEST_GROUP, or at least `inputs`; the last group may be short
    zeros: Tensor | None = None  # uint8 [outputs, groups], for integer codes only; None is the midpoint
    order: Tensor | None = None  # int32 [inputs]: GPTQ's activation order, which groups inputs that are not neighbours
    fp8_inputs: bool = False  # the format is made for activations rounded to FP8, so a card may multiply in FP8

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def dequantised(self) -> Tensor:
        """float32 [outputs, inputs]"""

        def spread(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(min(self.group_size, self.shape[1]), dim=1)[:, : self.shape[1]]

        zeros = MIDPOINT[self.code] if self.zeros is None else spread(self.zeros)
        weight = code_values(self.code, self.codes).sub_(zeros).mul_(spread(self.scales))
        return weight if self.order is None else weight[:, self.order.argsort()]

    def cropped(self, rows: range, columns: range) -> "Quantised":
        """The same weights, of these rows and columns. Groups get smaller if the columns start within one."""
        check_cut(columns, self.shape[1], self.group_size)
        kept_rows, kept_columns = slice(rows.start, rows.stop), slice(columns.start, columns.stop)
        first, skipped = divmod(columns.start, self.group_size)
        group_size = self.group_size
        groups: slice | Tensor = slice(first, first + -(-len(columns) // group_size))
        if skipped and skipped + len(columns) > group_size:
            group_size = math.gcd(skipped, group_size)
            groups = torch.arange(columns.start, columns.stop, group_size, device=self.codes.device) // self.group_size
        return replace(
            self,
            codes=self.codes[kept_rows, kept_columns],
            scales=self.scales[kept_rows, groups],
            group_size=group_size,
            zeros=None if self.zeros is None else self.zeros[kept_rows, groups],
            order=None if self.order is None else self.order[kept_columns],
        )

    def take_rows(self, rows: Tensor) -> "Quantised":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def regrouped(self, group_size: int) -> "Quantised":
        """The same weights in groups of `group_size`, each of which must lie within one of the present groups."""
        parents = torch.arange(0, self.shape[1], group_size, device=self.codes.device) // self.group_size
        zeros = None if self.zeros is None else self.zeros[:, parents]
        return replace(self, scales=self.scales[:, parents], zeros=zeros, group_size=group_size)

    def factored(self) -> "tuple[Tensor, Quantised]":
        """A float32 scale for each row, and what is left, in groups of 16, 32, 64 or 128.

        The scales that are left are at most 1, so 16 bits hold them. The row's is a power of two, so that this loses
        nothing where the checkpoint's had 16 bits, unless it is the row's only scale: then all that are left are 1.
        """
        if self.group_size >= self.shape[1]:
            rest = replace(self, scales=torch.ones_like(self.scales), group_size=self.shape[1])
            return self.scales[:, 0].contiguous(), rest.regrouped(LARGEST_GROUP)
        exponents = torch.frexp(self.scales.abs().amax(dim=1)).exponent.clamp(min=-100)
        row_scales = ((exponents + 127) << 23).view(torch.float32)
        rest = replace(self, scales=self.scales / row_scales[:, None])
        return row_scales, rest.regrouped(math.gcd(self.group_size, LARGEST_GROUP))


def check_cut(columns: range, inputs: int, group_size: int) -> None:
    """Refuses columns whose bounds would need groups smaller than the kernels take."""
    cuts = [bound for bound in (columns.start, columns.stop) if bound % SMALLEST_GROUP and bound != inputs]
    if columns and cuts and group_size < inputs:
        raise ModelError(
            f"A quantised matrix of {inputs} inputs in groups of {group_size} can be split only at multiples of "
            f"{SMALLEST_GROUP}, and not at {cuts[0]}; use another tensor_parallel_size, or 16-bit weights."
        )


def code_values(code: Code, codes: Tensor) -> Tensor:
    """A new float32 tensor."""
    if code == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if code == "fp4":
        table = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)], dtype=torch.float32)
        return table.to(codes.device)[codes.int()]
    return codes.float()
