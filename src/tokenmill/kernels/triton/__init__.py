"""The portable GPU path: Triton for everything but the matmuls, which are cuBLAS's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Recorder
from tokenmill.kernels.operands import AttentionSpec, Batch, Draws, KVCache, Matrix, Norm
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.kernels.triton import attention, rowwise, sampling
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.graphs import GraphRecorder


class TritonKernels(ReferenceKernels):
    """Keeps the reference's layouts."""

    description = "Triton kernels and cuBLAS"

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card) -> None:
        super().__init__(device, dtype)
        self.card = card

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """The default stream cannot be captured, and belongs to the caller's own work."""
        return torch.cuda.Stream(self.device)

    @contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), torch.cuda.stream(self._stream if self.device.type == "cuda" else None):
            yield

    def recorder(self) -> Recorder:
        return GraphRecorder() if self.device.type == "cuda" else Recorder()

    def fill_pending(self, token_ids: Tensor, drawn: Tensor) -> None:
        rowwise.fill_pending(self.card, token_ids, drawn)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out = table.data.new_empty(len(ids), table.inputs)
        self.take_rows(table.data, ids, out)
        return out

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        rowwise.take_rows(self.card, x, rows, out)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(self.card, x, norm)

    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        return rowwise.activate(self.card, x, activation, gated)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        if residual is not None and norm is None and activation is None and matrix.bias is None:
            return residual.addmm_(x, matrix.data.T)  # cuBLAS adds as it writes
        return super().linear(x, matrix, norm=norm, activation=activation, residual=residual)

    def logits(self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None) -> Tensor:
        if not self.card.recent_stack or self.dtype == torch.float32:
            return super().logits(x, matrix, norm=norm)
        logits = torch.mm(x if norm is None else self.normalize(x, norm), matrix.data.T, out_dtype=torch.float32)
        return logits if matrix.bias is None else logits.add_(matrix.bias)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return attention.attend(self.card, qkv, spec, cache, batch)

    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        sampling.sample(self.card, logits, draws, out)
