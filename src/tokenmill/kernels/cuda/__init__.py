"""What Triton and cuBLAS do clearly worse: the matmul for a few tokens, fused with all that surrounds it."""

import torch
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.cuda.matmul import MAX_TOKENS, linear
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.kernels.triton import TritonKernels


class CudaKernels(TritonKernels):
    """For bf16 and fp16, on sm_80 and later."""

    description = "CUDA and Triton kernels and cuBLAS"

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if not _suits(x):
            return super().linear(x, matrix, norm=norm, activation=activation, residual=residual)
        x, norm = self._leave_foldable(x, norm)
        y = x.new_empty(len(x), matrix.outputs // (1 + matrix.gated)) if residual is None else residual
        return linear(self.card, x, matrix, y, norm, activation, residual is not None)

    def logits(self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None) -> Tensor:
        if not _suits(x):
            return super().logits(x, matrix, norm=norm)
        x, norm = self._leave_foldable(x, norm)
        return linear(self.card, x, matrix, x.new_empty(len(x), matrix.outputs, dtype=torch.float32), norm, None, False)

    def _leave_foldable(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, Norm | None]:
        """Applies a norm that the matmul cannot. That scales last, and fp16 may not hold x times the gain."""
        if norm is None or (self.dtype == torch.bfloat16 and not norm.centered and norm.bias is None):
            return x, norm
        return self.normalize(x, norm), None


def _suits(x: Tensor) -> bool:
    return len(x) <= MAX_TOKENS and x.shape[1] % 8 == 0  # rows are read 16 bytes at a time
