"""What Triton and cuBLAS do clearly worse: matmuls for few tokens or on codes, and Hopper's long prefills."""

import torch
from torch import Tensor

from tokenmill.kernels.cuda import batch_matmul, dense_matmul, matmul, prefill
from tokenmill.kernels.operands import AttentionSpec, Batch, Experts, KVCache, Matrix, Norm
from tokenmill.kernels.triton import TritonKernels, attention
from tokenmill.kernels.triton.ending import Ending
from tokenmill.kernels.triton.experts.choice import combine


class CudaKernels(TritonKernels):
    """For bf16 and fp16, on sm_80 and later."""

    description = "CUDA and Triton kernels and cuBLAS"

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        if prefill.suits(self.card, len(qkv), spec):
            return attention.attend(self.card, qkv, spec, cache, batch, prefill.attend_runs)
        return super().attend(qkv, spec, cache, batch)

    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        card, are_plain = self.card, experts.up.encoding is None or self._multiplies_in_fp8(experts.up)
        if not matmul.suits_experts(card, x, experts, are_plain=are_plain):
            return super().mix_experts(x, experts, batch, norm=norm, residual=residual)
        given, (x, norm) = x, self._with_foldable_norm(x, norm)
        choice = self._choose_experts(given, x, norm, experts, batch)
        return combine(card, matmul.multiply_experts(card, x, experts, norm, choice.experts), choice, residual)

    def _with_foldable_norm(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """The small matmul folds a norm in by scaling last, and fp16 may not hold x times the gain."""
        if norm is not None and (self.dtype != torch.bfloat16 or norm.centered or norm.bias is not None):
            return self.normalize(x, norm), None
        return x, norm

    def _multiply(self, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Tensor:
        card = self.card
        if matmul.suits(card, x, matrix):
            x, norm = self._with_foldable_norm(x, norm)
            return matmul.multiply(card, x, matrix, norm, ending)
        if dense_matmul.suits(card, x, matrix, ending):
            return dense_matmul.multiply(card, self._normalized(x, norm), matrix, ending)
        if batch_matmul.suits(card, x, matrix) and not self._multiplies_in_fp8(matrix):
            return batch_matmul.multiply(card, self._normalized(x, norm), matrix, ending)
        return super()._multiply(x, matrix, norm, ending)
