"""Every operation in plain torch: the definition that tuned kernels are held to, and the path for other hardware."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import (
    Adapters,
    AdapterSlots,
    AttentionSpec,
    Batch,
    DeltaSpec,
    Draws,
    Experts,
    Factors,
    KVCache,
    Matrix,
    Norm,
    States,
)
from tokenmill.kernels.quantised import Quantised
from tokenmill.kernels.reference import adapters as low_rank
from tokenmill.kernels.reference import attention, delta, quantised, sampling
from tokenmill.kernels.reference.activations import activated
from tokenmill.kernels.reference.experts import mix
from tokenmill.kernels.reference.norm import normalized


class ReferenceKernels(Kernels):
    """Matrices stay row-major, and a cache is [blocks, kv heads, block size, head size]."""

    description = "reference kernels (plain torch)"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = self.activation_dtype = dtype

    def trim(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def close(self) -> None:
        self.trim()

    def pack(self, weight: Tensor | Quantised, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        if isinstance(weight, Quantised):
            data, encoding = quantised.pack_codes(weight, self.device, self.dtype)
        else:
            data, encoding = torch.empty(weight.shape, device=self.device, dtype=self.dtype).copy_(weight), None
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        return Matrix(data, weight.shape[0], weight.shape[1], bias, gated, encoding)

    def pack_stack(self, weight: Tensor | Quantised, bias: Tensor | None, count: int, *, gated: bool = False) -> Matrix:
        return self.pack(weight, bias, gated=gated)

    def allocate_adapters(
        self, matrix: Matrix, parts: Sequence[int], num_slots: int, max_rank: int, *, table: bool = False
    ) -> AdapterSlots:
        inputs = matrix.outputs if table else matrix.inputs
        return low_rank.allocate(parts, inputs, num_slots, max_rank, self.device, self.dtype)

    def fill_slot(self, slots: AdapterSlots, slot: int, factors: Sequence[Factors | None]) -> None:
        low_rank.fill(slots, slot, factors)

    def allocate_cache(
        self, spec: AttentionSpec, num_blocks: int, block_size: int, dtype: torch.dtype | None = None
    ) -> KVCache:
        shape = (2, num_blocks, spec.num_kv_heads, block_size, spec.head_size)
        keys, values = torch.empty(shape, device=self.device, dtype=dtype or self.dtype)
        return KVCache(keys, values, block_size)

    def allocate_states(self, spec: DeltaSpec, num_slots: int, dtype: torch.dtype) -> States:
        return delta.allocate(spec, num_slots, dtype, like=spec.norm.gain)

    def fill_pending(self, token_ids: Tensor, drawn: Tensor) -> None:
        looked_up = drawn[(-1 - token_ids).clamp(min=0)].clamp(min=0)
        token_ids.copy_(torch.where(token_ids < 0, looked_up, token_ids))

    def embed(self, table: Matrix, ids: Tensor, adapters: Adapters | None = None) -> Tensor:
        rows = (
            table.data.index_select(0, ids) if table.encoding is None else quantised.unpacked(table, ids).to(self.dtype)
        )
        return rows if adapters is None else low_rank.adapted(rows, adapters, lambda own, down: down.T[ids[own]])

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        torch.index_select(x, 0, rows, out=out)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x.add_(y)

    def scale(self, x: Tensor, factor: float, *, soft_cap: float | None = None) -> Tensor:
        return x.mul_(factor) if soft_cap is None else x.copy_((x.float() * (factor / soft_cap)).tanh() * soft_cap)

    def multiply(self, x: Tensor, y: Tensor, columns: range, *, sigmoid: bool = False) -> Tensor:
        factors = y[:, columns.start : columns.stop].float()
        return x.mul_(factors.sigmoid() if sigmoid else factors)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return normalized(x.view(-1, len(norm.gain)), norm).view(x.shape).to(x.dtype)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        adapters: Adapters | None = None,
    ) -> Tensor:
        if norm is not None:
            x = self.normalize(x, norm)
        weight = matrix.data if matrix.encoding is None else quantised.unpacked(matrix).to(self.dtype)
        if adapters is None:
            y = F.linear(x, weight, matrix.bias)
        else:
            y = low_rank.adapted(F.linear(x, weight), adapters, lambda own, down: F.linear(x[own], down))
            y = y if matrix.bias is None else y.add_(matrix.bias)
        if activation is not None:
            y = activated(y, activation, gated=matrix.gated)
        return y if residual is None else self.add(residual, y)

    def logits(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        return self.linear(x, matrix, norm=norm, adapters=adapters).float()

    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        normed = x if norm is None else self.normalize(x, norm)
        mixed = mix(normed, normed if experts.router_norm is None else self.normalize(x, experts.router_norm), experts)
        return mixed.to(x.dtype) if residual is None else residual.add_(mixed)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return attention.attend(qkv, spec, cache, batch)

    def recur(self, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
        return delta.recur(qkvz, steps, spec, states, batch)

    def mask(self, logits: Tensor, masks: Tensor, places: Tensor) -> None:
        bits = masks[places.clamp(min=0), :, None] >> torch.arange(32, dtype=torch.int32, device=self.device) & 1
        logits.masked_fill_((bits.flatten(1)[:, : logits.shape[1]] == 0) & (places >= 0)[:, None], -torch.inf)

    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        out.copy_(sampling.sample(logits, draws))
