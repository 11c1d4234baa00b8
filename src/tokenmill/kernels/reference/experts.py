"""A mixture of experts, one expert at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.kernels.operands import Experts, Matrix
from tokenmill.kernels.reference import quantised
from tokenmill.kernels.reference.activations import activated


def choose(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each token's experts and their float32 weights, both [tokens, num_chosen]."""
    router = experts.router
    scores = F.linear(x.float(), router.data.float(), None if router.bias is None else router.bias.float())
    chosen = scores.sort(dim=1, descending=True, stable=True).indices[:, : experts.num_chosen]
    weights = scores.gather(1, chosen).softmax(1) if experts.renormalised else scores.softmax(1).gather(1, chosen)
    return chosen, weights if experts.scales is None else weights * experts.scales[chosen]


def mix(x: Tensor, router_input: Tensor, experts: Experts) -> Tensor:
    """In float32."""
    chosen, weights = choose(router_input, experts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in sorted(set(chosen.flatten().tolist())):
        tokens, places = torch.where(chosen == expert)
        inner = activated(_product(x[tokens], experts.up, expert, experts.count), experts.activation, gated=True)
        total[tokens] += _product(inner, experts.down, expert, experts.count) * weights[tokens, places, None]
    return total


def _product(x: Tensor, stack: Matrix, expert: int, count: int) -> Tensor:
    rows = slice(expert * stack.outputs // count, (expert + 1) * stack.outputs // count)
    weight = stack.data[rows] if stack.encoding is None else quantised.unpacked(stack, rows).to(x.dtype)
    return F.linear(x, weight, None if stack.bias is None else stack.bias[rows])
