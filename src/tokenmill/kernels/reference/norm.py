"""RMSNorm and LayerNorm."""

from torch import Tensor

from tokenmill.kernels.operands import Norm


def normalized(x: Tensor, norm: Norm) -> Tensor:
    """In float32, whatever the dtype of x."""
    x = x.float()
    if norm.centered:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * norm.gain
    return x if norm.bias is None else x + norm.bias
