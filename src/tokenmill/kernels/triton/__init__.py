"""The portable GPU path: Triton for everything but the 16-bit matmuls, which are cuBLAS's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.model import Activation
from tokenmill.kernels.interface import Recorder
from tokenmill.kernels.operands import (
    Adapters,
    AttentionSpec,
    Batch,
    DeltaSpec,
    Draws,
    Experts,
    KVCache,
    Matrix,
    Norm,
    States,
)
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.kernels.reference.quantised import STEP
from tokenmill.kernels.triton import adapters as low_rank
from tokenmill.kernels.triton import attention, codes, delta, matmul, rowwise, sampling
from tokenmill.kernels.triton.card import Card
from tokenmill.kernels.triton.ending import Ending, end
from tokenmill.kernels.triton.experts import grouped
from tokenmill.kernels.triton.experts.choice import Choice, choose, combine
from tokenmill.kernels.triton.graphs import GraphRecorder

# With more, unpacking a quantised matrix for the moment costs less than cuBLAS then gains.
MAX_TOKENS_ON_CODES = 128


class TritonKernels(ReferenceKernels):
    """Keeps the reference's layouts."""

    description = "Triton kernels and cuBLAS"

    def __init__(self, device: torch.device, dtype: torch.dtype, card: Card) -> None:
        super().__init__(device, dtype)
        self.card = card
        self.reads_prefixes_once = not card.deterministic
        self.routes_every_step = card.deterministic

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

    def embed(self, table: Matrix, ids: Tensor, adapters: Adapters | None = None) -> Tensor:
        if table.encoding is None:
            out = table.data.new_empty(len(ids), table.inputs)
            self.take_rows(table.data, ids, out)
        else:
            out = codes.unpack(self.card, table, self.dtype, ids).data
        if adapters is None:
            return out
        return low_rank.expand(self.card, out, low_rank.shrink(self.card, ids, adapters), adapters, table, Ending())

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        rowwise.take_rows(self.card, x, rows, out)

    def scale(self, x: Tensor, factor: float, *, soft_cap: float | None = None) -> Tensor:
        return rowwise.scale(self.card, x, factor, soft_cap)

    def multiply(self, x: Tensor, y: Tensor, columns: range, *, sigmoid: bool = False) -> Tensor:
        return rowwise.multiply(self.card, x, y, columns.start, run=len(columns), stride=0, sigmoid=sigmoid)

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return rowwise.normalize(self.card, x, norm)

    def add_normalized(self, residual: Tensor, x: Tensor, norm: Norm, *, factor: float = 1.0) -> Tensor:
        return rowwise.add_normalized(self.card, residual, x, norm, factor)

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
        return self._adapt_and_multiply(x, matrix, norm, Ending(activation, residual), adapters)

    def logits(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        return self._adapt_and_multiply(x, matrix, norm, Ending(wide=True), adapters)

    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        card, given, x = self.card, x, self._normalized(x, norm)
        choice = self._choose_experts(given, x, None, experts, batch)
        groups = grouped.group(card, choice.experts, experts.count)
        for stack, activation in (experts.up, experts.activation), (experts.down, None):
            x, scales = rowwise.round_to_fp8(card, x, None) if self._multiplies_in_fp8(stack) else (x, None)
            x = grouped.multiply(card, x, scales, stack, groups, Ending(activation), self.dtype)
        return combine(card, x, choice, residual)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        return attention.attend(self.card, qkv, spec, cache, batch)

    def recur(self, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
        return delta.recur(self.card, qkvz, steps, spec, states, batch)

    def mask(self, logits: Tensor, masks: Tensor, places: Tensor) -> None:
        rowwise.mask(self.card, logits, masks, places)

    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        sampling.sample(self.card, logits, draws, out)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return rowwise.log_softmax(self.card, logits)

    def _choose_experts(self, given: Tensor, x: Tensor, norm: Norm | None, experts: Experts, batch: Batch) -> Choice:
        """`norm` of `x` is the experts' input. A router with a norm of its own starts from `given`."""
        x, norm = (x, norm) if experts.router_norm is None else (given, experts.router_norm)
        return choose(self.card, self.logits(x, experts.router, norm=norm), experts, batch.slots)

    def _adapt_and_multiply(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending, adapters: Adapters | None
    ) -> Tensor:
        order = matrix.encoding.order if matrix.encoding else None
        if adapters is None and order is None:
            return self._multiply(x, matrix, norm, ending)
        x = self._normalized(x, norm)
        ordered = x if order is None else x.index_select(1, order)
        if adapters is None:
            return self._multiply(ordered, matrix, None, ending)
        shrunk = low_rank.shrink(self.card, x, adapters)
        product = self._multiply(ordered, replace(matrix, bias=None, gated=False), None, Ending(wide=ending.wide))
        return low_rank.expand(self.card, product, shrunk, adapters, matrix, ending)

    def _multiply(self, x: Tensor, matrix: Matrix, norm: Norm | None, ending: Ending) -> Tensor:
        card = self.card
        if self._multiplies_in_fp8(matrix):
            return matmul.multiply(card, *rowwise.round_to_fp8(card, x, norm), matrix, ending, ending.output(x, matrix))
        x = self._normalized(x, norm)
        is_few = len(x) <= (MAX_TOKENS_ON_CODES if card.multiplies_on_tensor_cores(self.dtype) else 16)
        if card.deterministic or (matrix.encoding and is_few):
            return matmul.multiply(card, x, None, matrix, ending, ending.output(x, matrix))
        return self._multiply_in_cublas(
            x, codes.unpack(card, matrix, self.dtype) if matrix.encoding else matrix, ending
        )

    def _multiply_in_cublas(self, x: Tensor, matrix: Matrix, ending: Ending) -> Tensor:
        if ending.wide and self.card.recent_stack and self.dtype != torch.float32:
            logits = torch.mm(x, matrix.data.T, out_dtype=torch.float32)
            return logits if matrix.bias is None else logits.add_(matrix.bias)
        if ending.activation is None and ending.residual is None:
            y = F.linear(x, matrix.data, matrix.bias)
            return y.float() if ending.wide else y
        if ending.activation is None and ending.residual is not None and matrix.bias is None:
            return ending.residual.addmm_(x, matrix.data.T)  # cuBLAS adds as it writes
        return end(self.card, F.linear(x, matrix.data)[:, None], matrix, ending, ending.output(x, matrix))

    def _multiplies_in_fp8(self, matrix: Matrix) -> bool:
        encoding = matrix.encoding
        allowed = encoding is not None and encoding.fp8_inputs and encoding.group_size == STEP
        return allowed and self.card.multiplies_fp8(self.dtype)

    def _normalized(self, x: Tensor, norm: Norm | None) -> Tensor:
        return x if norm is None else self.normalize(x, norm)
