"""Random mixtures of experts, and tokens for them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tests.kernels.batches import make_batch
from tests.kernels.comparing import REFERENCE, normal
from tests.kernels.quantised import random_quantised
from tokenmill.kernels.operands import Experts
from tokenmill.kernels.quantised import Quantised

CLEAR_LEAD = 0.04  # of a score: several times what rounding the router's input to bfloat16 can move it


@dataclass(frozen=True)
class Mixture:
    """Before it is packed."""

    router: Tensor
    up: Tensor | Quantised
    down: Tensor | Quantised
    router_bias: Tensor | None
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    num_chosen: int
    renormalised: bool

    def packed(self, kernels):
        count = len(self.router)
        up = kernels.pack_stack(self.up, self.up_bias, count, gated=True)
        down = kernels.pack_stack(self.down, self.down_bias, count)
        router = kernels.pack(self.router, self.router_bias)
        return Experts(router, up, down, self.activation, self.num_chosen, self.renormalised)

    def expected(self, x, norm=None):
        up, down = (each.dequantised() if isinstance(each, Quantised) else each for each in (self.up, self.down))
        return REFERENCE.mix_experts(x, replace(self, up=up, down=down).packed(REFERENCE), batch_of(len(x)), norm=norm)

    def clear_tokens(self, kernels, tokens, norm=None):
        """Tokens that choose the same experts however a path rounds."""
        x = normal(kernels, 6 * tokens + 50, self.router.shape[1], scale=0.5 if norm else 1)
        scores = REFERENCE.linear(x, REFERENCE.pack(self.router, self.router_bias), norm=norm)
        best = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).topk(self.num_chosen + 1).values
        x = x[best[:, -2] - best[:, -1] > CLEAR_LEAD][:tokens]
        assert len(x) == tokens
        return x


def random_experts(
    kernels, count, num_chosen, hidden, inner, *, codes=None, biases=False, activation="silu", renormalised=True
):
    """`codes` has random_quantised's arguments, or is "mxfp4"."""

    def stack(outputs, inputs, gain):
        if codes is None:
            return normal(kernels, count * outputs, inputs, scale=gain * inputs**-0.5)
        if codes == "mxfp4":
            weight = random_quantised(count * outputs, inputs, "fp4", 32)
            return replace(weight, scales=gain * weight.scales.abs().log2().round().exp2())
        weight = random_quantised(count * outputs, inputs, **codes)
        return replace(weight, scales=gain * weight.scales)

    gain = 4 if activation == "clamped_swiglu" else 1  # so that many gates and values reach the clamp
    return Mixture(
        normal(kernels, count, hidden, scale=1.5 * hidden**-0.5),
        stack(2 * inner, hidden, gain),
        stack(hidden, inner, 2 / gain**2),
        *(normal(kernels, count * size, scale=0.5) if biases else None for size in (1, 2 * inner, hidden)),
        activation,
        num_chosen,
        renormalised,
    )


def batch_of(tokens, device="cpu", padding=0):
    return make_batch([range(tokens)], [range(-(-tokens // 16))], 16, device, padding=padding)
