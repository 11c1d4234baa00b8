"""What follows an MLP's first matrix."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.model import CLAMP, ExpertActivation

_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def activated(y: Tensor, activation: ExpertActivation, *, gated: bool) -> Tensor:
    if not gated:
        return _PLAIN[activation](y)
    gates, values = y.chunk(2, dim=-1)
    if activation != "clamped_swiglu":
        return _PLAIN[activation](gates) * values
    gates = gates.clamp(max=CLAMP)
    return gates * torch.sigmoid(1.702 * gates) * (values.clamp(-CLAMP, CLAMP) + 1)
