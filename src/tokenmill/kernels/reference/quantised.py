"""How a quantised matrix lies in memory for the reference and on a GPU.

Rows stay rows, padded to whole *steps* of 128 inputs. 8-bit codes are bytes in their order, with integers made signed.
4-bit codes are 32 int16 for a step: nibble i of number j is input 32 * i + j. So one shift and one mask turn two
neighbours into a pair of 16-bit floats, in the order that tensor cores want.

Scales and zero points are [groups, outputs], in the activations' dtype. A symmetric matrix with one scale a row has
neither. The zero points of int8 are signed like its codes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.operands import Encoding, Matrix
from tokenmill.kernels.quantised import BITS, MIDPOINT, Quantised, code_values

STEP = 128


def pack_codes(weight: Quantised, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Encoding]:
    outputs, inputs = weight.shape
    row_scales, rest = weight.factored()
    codes = F.pad(weight.codes.to(device), (0, -inputs % STEP)).contiguous()
    if BITS[weight.code] == 4:
        low, second, third, high = codes.view(outputs, -1, 4, STEP // 4).unbind(2)
        data = torch.stack([low | second << 4, third | high << 4], dim=-1).view(outputs, -1).view(torch.int16)
    else:
        data = (codes ^ 0x80).view(torch.int8) if weight.code == "int8" else codes.clone()

    def by_group(values: Tensor) -> Tensor:
        padding = codes.shape[1] // rest.group_size - values.shape[1]
        return F.pad(values.to(device, dtype).T, (0, 0, 0, padding)).contiguous()

    has_groups = weight.group_size < inputs or weight.zeros is not None
    return data, Encoding(
        weight.code,
        rest.group_size,
        row_scales.to(device, copy=True),
        by_group(rest.scales) if has_groups else None,
        None if rest.zeros is None else by_group(rest.zeros.float() - (128 if weight.code == "int8" else 0)),
        None if weight.order is None else weight.order.to(device, copy=True),
        weight.fp8_inputs,
    )


def unpacked(matrix: Matrix, rows: Tensor | slice = slice(None)) -> Tensor:
    """Those rows of the weight, in float32."""
    encoding, codes = matrix.encoding, matrix.data[rows]
    assert encoding is not None
    if BITS[encoding.code] == 4:
        steps = codes.view(len(codes), -1, 1, STEP // 4)
        codes = torch.cat([steps >> shift & 15 for shift in (0, 4, 8, 12)], dim=2).flatten(1)
    weight = code_values(encoding.code, codes).view(len(codes), -1, encoding.group_size)
    if encoding.zeros is not None:
        weight -= encoding.zeros.T[rows][..., None]
    elif encoding.code == "int4":
        weight -= MIDPOINT["int4"]
    if encoding.scales is not None:
        weight *= encoding.scales.T[rows][..., None]
    weight = weight.flatten(1)[:, : matrix.inputs] * encoding.row_scales[rows][:, None]
    return weight if encoding.order is None else weight[:, encoding.order.argsort()]
