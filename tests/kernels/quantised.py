"""Random quantised matrices, adapters and routings."""

import numpy as np
import torch

from tokenmill.kernels.operands import Factors
from tokenmill.kernels.quantised import BITS, Quantised
from tokenmill.kernels.routing import RoutingLayout

SPREAD = {"int4": 5, "int8": 80, "fp4": 3, "fp8": 100}  # about the size of a code's value


def random_quantised(outputs, inputs, code, group_size=None, *, zeros=False, order=False, fp8_inputs=False):
    """Every code occurs, and the scales differ widely and have both signs. With no `group_size`, a row is one group."""
    codes = torch.randint(2 ** BITS[code], (outputs, inputs), dtype=torch.uint8)
    if code == "fp8":
        codes[codes & 0x7F == 0x7F] = 1  # those are NaN
    shape = (outputs, -(-inputs // (group_size or inputs)))
    sizes = torch.empty(shape).uniform_(-2, 1).exp2() * torch.randn(shape).sign() * inputs**-0.5 / SPREAD[code]
    return Quantised(
        code,
        codes,
        sizes.bfloat16().float(),
        group_size or inputs,
        torch.randint(2 ** BITS[code], shape, dtype=torch.uint8) if zeros else None,
        torch.randperm(inputs).int() if order else None,
        fp8_inputs,
    )


def random_factors(outputs, inputs, rank, *, dora=False, one_hot=False):
    """Their change is about as large as the product of a matrix that keeps its input's size."""
    down = torch.randn(rank, inputs) * (1 if one_hot else inputs**-0.5)
    up = (torch.randn(rank, outputs) * rank**-0.5).T
    return Factors(down, up, torch.rand(outputs) + 0.5 if dora else None)


def make_routing(token_slots, num_slots, device, *, padded=None):
    layout = RoutingLayout(padded or len(token_slots), num_slots)
    words = np.empty(layout.num_words, np.int32)
    layout.write(words, np.array(token_slots))
    return layout.view(torch.from_numpy(words).to(device))
