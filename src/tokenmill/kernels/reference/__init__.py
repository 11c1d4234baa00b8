"""Every operation in plain torch: the definition that tuned kernels are held to, and the path for other hardware."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AttentionSpec, Batch, Draws, KVCache, Matrix, Norm
from tokenmill.kernels.reference import attention, sampling
from tokenmill.kernels.reference.norm import normalized

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class ReferenceKernels(Kernels):
    """Matrices stay row-major, and a cache is [blocks, kv heads, block size, head size]."""

    description = "reference kernels (plain torch)"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype

    def close(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        data = torch.empty(weight.shape, device=self.device, dtype=self.dtype).copy_(weight)
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        return Matrix(data, weight.shape[0], weight.shape[1], bias, gated)

    def allocate_cache(self, spec: AttentionSpec, num_blocks: int, block_size: int) -> KVCache:
        shape = (2, num_blocks, spec.num_kv_heads, block_size, spec.head_size)
        keys, values = torch.empty(shape, device=self.device, dtype=self.dtype)
        return KVCache(keys, values, block_size)

    def fill_pending(self, token_ids: Tensor, drawn: Tensor) -> None:
        looked_up = drawn[(-1 - token_ids).clamp(min=0)].clamp(min=0)
        token_ids.copy_(torch.where(token_ids < 0, looked_up, token_ids))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.data.index_select(0, ids)

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalized(x, norm).to(x.dtype)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        if not gated:
            return ACTIVATIONS[activation](x)
        gates, values = x.chunk(2, dim=-1)
        return ACTIVATIONS[activation](gates) * values

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if norm is not None:
            x = self.normalize(x, norm)
        y = F.linear(x, matrix.data, matrix.bias)
        if activation is not None:
            y = self.activate(y, activation, matrix.gated)
        return y if residual is None else self.add(residual, y)

    def logits(self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None) -> Tensor:
        return self.linear(x, matrix, norm=norm).float()

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return attention.attend(qkv, spec, cache, batch)

    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        out.copy_(sampling.sample(logits, draws))
