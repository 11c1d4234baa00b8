"""What Triton and cuBLAS do clearly worse: the fused matmul for a few tokens, and matmuls on quantised weights."""

import torch
from torch import Tensor

from tokenmill.kernels.cuda import batch_matmul, matmul
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.kernels.triton import TritonKernels
from tokenmill.kernels.triton.ending import Ending


class CudaKernels(TritonKernels):
    """For bf16 and fp16, on sm_80 and later."""

    description = "CUDA and Triton kernels and cuBLAS"

    def _multiply(self, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Tensor:
        if not matmul.suits(x, matrix):
            if batch_matmul.suits(x, matrix) and not self._multiplies_in_fp8(matrix):
                return batch_matmul.multiply(self.card, self._normalized(x, norm), matrix, ending)
            return super()._multiply(x, matrix, norm, ending)
        # The matmul folds a norm in by scaling last, and fp16 may not hold x times the gain.
        if norm is not None and (self.dtype != torch.bfloat16 or norm.centered or norm.bias is not None):
            x, norm = self.normalize(x, norm), None
        return matmul.multiply(self.card, x, matrix, norm, ending)
