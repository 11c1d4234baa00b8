"""Each operation as a call into C, made at once or added to the recording in progress."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenmill.config.host import trim_heap
from tokenmill.config.model import Activation
from tokenmill.kernels.cpu import fields
from tokenmill.kernels.cpu.call import Call, Fields
from tokenmill.kernels.cpu.fields import ACTIVATIONS, DTYPES
from tokenmill.kernels.cpu.layout import PanelEncoding, band_row_floats, dense_numbers, quantised_bytes, round_up
from tokenmill.kernels.cpu.library import choose_variant
from tokenmill.kernels.cpu.memory import WeightMemory, reserve_tensor
from tokenmill.kernels.cpu.openmp import torch_on_this_thread
from tokenmill.kernels.cpu.pool import Pool
from tokenmill.kernels.cpu.recorder import CpuRecorder, recording_on
from tokenmill.kernels.interface import Kernels, Recorder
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

PAGE = 16  # slots; this and the next are native/cache.h's
MAX_HEAD_SIZE = 512
MAX_DELTA_SIZE = 128  # this and the next are native/delta.c's
MAX_TAPS = 4
ROWS_AT_ONCE = 192  # of a matmul: enough to hide the reading of the weights, few enough to stay in the cache
EXPERT_WORKSPACE_BYTES = 64 << 20  # a step that would need more takes its tokens in rounds
PARTIALS_PER_THREAD = 512  # of attention; a step that would need more has enough runs to share out evenly
NO_WINDOW = 1 << 30
MAX_RANKED = 256  # of a row's best scores: C sorts them by insertion, so more are left to torch


class CpuKernels(Kernels):
    """Activations are float32. `variant` names a build in variants.py; None is the best that is switched on."""

    def __init__(self, dtype: torch.dtype, threads: int, variant: str | None = None) -> None:
        if dtype not in DTYPES or threads < 1:
            raise ValueError(f"The C kernels need one of {DTYPES} and at least one thread, not {dtype} and {threads}.")
        self.variant, library = choose_variant(variant)
        self.description = f"C kernels ({self.variant.title}, {threads} thread{'s' if threads > 1 else ''})"
        self.device = torch.device("cpu")
        self.dtype = dtype
        self.activation_dtype = torch.float32
        self.threads = threads
        self._pool = Pool(library, threads)
        self._weights = WeightMemory()

    def between_kernels(self) -> AbstractContextManager[None]:
        return torch_on_this_thread()

    def recorder(self) -> Recorder:
        return CpuRecorder(self._pool)

    def trim(self) -> None:
        self._weights = WeightMemory()
        trim_heap()  # of torch's freed tensors, up to tens of megabytes each

    def close(self) -> None:
        self._pool.close()
        self.trim()

    def pack(self, weight: Tensor | Quantised, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self.pack_stack(weight, bias, 1, gated=gated)

    def pack_stack(self, weight: Tensor | Quantised, bias: Tensor | None, count: int, *, gated: bool = False) -> Matrix:
        """Each expert is an ordinary packed matrix, and they lie end to end."""
        if bias is not None:
            bias = torch.empty(bias.shape, dtype=torch.float32).copy_(bias)
        if isinstance(weight, Quantised):
            return self._pack_codes(weight, bias, count, gated)
        outputs, inputs = weight.shape
        numbers = count * dense_numbers(self.variant, outputs // count, inputs)
        data = self._weights.take(numbers * self.dtype.itemsize).view(self.dtype)
        for panels, rows in zip(data.chunk(count), weight.chunk(count), strict=True):
            self._pack_into(Matrix(panels, len(rows), inputs, gated=gated), rows)
        return Matrix(data, outputs, inputs, bias, gated)

    def allocate_adapters(
        self, matrix: Matrix, parts: Sequence[int], num_slots: int, max_rank: int, *, table: bool = False
    ) -> AdapterSlots:
        """As native/adapters.h describes. Only the pages that `fill_slot` writes become resident."""
        inputs, rank = matrix.outputs if table else matrix.inputs, round_up(max_rank, self.variant.lanes)
        return AdapterSlots(
            tuple(parts),
            down=reserve_tensor(self.dtype, num_slots, dense_numbers(self.variant, len(parts) * rank, inputs)),
            up=reserve_tensor(self.dtype, num_slots, sum(dense_numbers(self.variant, part, rank) for part in parts)),
            gains=reserve_tensor(torch.float32, num_slots, sum(parts)),
            ranks=torch.zeros(num_slots, len(parts) + 1, dtype=torch.int32),
        )

    def fill_slot(self, slots: AdapterSlots, slot: int, factors: Sequence[Factors | None]) -> None:
        ranks = [0 if each is None else round_up(len(each.down), self.variant.lanes) for each in factors]
        slots.ranks[slot] = torch.tensor([0, *accumulate(ranks)])
        downs, unused = [], slots.up[slot]
        for each, rank, outputs in zip(factors, ranks, slots.parts, strict=True):
            if each is not None:
                downs.append(F.pad(each.down.to(self.dtype), (0, 0, 0, rank - len(each.down))))
                self._pack_into(Matrix(unused, outputs, len(each.down)), each.up)
                unused = unused[dense_numbers(self.variant, outputs, rank) :]
        if downs:
            down = torch.cat(downs)
            self._pack_into(Matrix(slots.down[slot], len(down), down.shape[1]), down)
            for each, (start, end) in zip(factors, pairwise(slots.part_bounds), strict=True):
                slots.gains[slot, start:end] = 1 if each is None or each.gains is None else each.gains

    def allocate_cache(
        self, spec: AttentionSpec, num_blocks: int, block_size: int, dtype: torch.dtype | None = None
    ) -> KVCache:
        if block_size % PAGE or spec.head_size > MAX_HEAD_SIZE:
            raise ValueError(f"The C kernels need blocks of a multiple of {PAGE} and heads of at most {MAX_HEAD_SIZE}.")
        pages = (num_blocks, spec.num_kv_heads, block_size // PAGE)
        numbers, slack = math.prod(pages) * PAGE * spec.head_size, 2 * self.variant.lanes
        memory = reserve_tensor(dtype or self.dtype, 2 * numbers + slack)
        keys = memory[:numbers].view(*pages, spec.head_size, PAGE)
        values = memory[numbers : 2 * numbers].view(*pages, PAGE, spec.head_size)
        return KVCache(keys, values, block_size)

    def allocate_states(self, spec: DeltaSpec, num_slots: int, dtype: torch.dtype) -> States:
        """As native/delta.c describes. Only the slots that are written become resident."""
        if dtype != torch.float32:
            raise ValueError(f"The C kernels keep recurrent states in float32, not {dtype}.")
        if max(spec.key_size, spec.value_size) > MAX_DELTA_SIZE or len(spec.convolution) > MAX_TAPS:
            raise ValueError(
                f"The C kernels need recurrent heads of at most {MAX_DELTA_SIZE} and at most {MAX_TAPS} taps."
            )
        heads = (num_slots, spec.num_value_heads)
        matrices = reserve_tensor(dtype, *heads, spec.key_size * spec.value_size)
        return States(matrices, reserve_tensor(dtype, *heads, len(spec.convolution) - 1, spec.head_channels))

    def fill_pending(self, token_ids: Tensor, drawn: Tensor) -> None:
        self._call("fill_pending", len(token_ids), token_ids=token_ids, drawn=drawn, num_drawn=len(drawn))

    def embed(self, table: Matrix, ids: Tensor, adapters: Adapters | None = None) -> Tensor:
        out = self._empty(len(ids), table.inputs)
        adapter_fields = self._adapters(adapters, inputs=table.outputs, rows_at_once=self.threads, one_hot=True)
        self._call("embed", len(ids), table=fields.of_matrix(table), ids=ids, adapters=adapter_fields, out=out)
        return out

    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        self._call("take_rows", len(rows), x=x, indices=rows, out=out, x_rows=len(x), size=x.shape[1])

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        self._call("add", len(x), x=x, y=y, size=x.shape[1])
        return x

    def scale(self, x: Tensor, factor: float, *, soft_cap: float | None = None) -> Tensor:
        self._call("scale", len(x), x=x, factor=float(factor), soft_cap=float(soft_cap or 0), size=x.shape[1])
        return x

    def multiply(self, x: Tensor, y: Tensor, columns: range, *, sigmoid: bool = False) -> Tensor:
        self._call(
            "multiply",
            len(x),
            x=x,
            size=x.shape[1],
            y=y,
            y_size=y.shape[1],
            first_column=columns.start,
            num_columns=len(columns),
            sigmoid=sigmoid,
        )
        return x

    def normalize(self, x: Tensor, norm: Norm) -> Tensor:
        return self._normalize(x, norm, self._empty(*x.shape), accumulate=False)

    def add_normalized(self, residual: Tensor, x: Tensor, norm: Norm, *, factor: float = 1.0) -> Tensor:
        return self._normalize(x, norm, residual, accumulate=True, factor=factor)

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
        out = self._empty(len(x), fields.width(matrix)) if residual is None else residual
        workspace = self._empty(min(len(x), ROWS_AT_ONCE), band_row_floats(self.variant, matrix))
        self._call(
            "linear",
            len(x),
            x=x,
            norm=fields.of_norm(norm),
            matrix=fields.of_matrix(matrix),
            adapters=self._adapters(adapters, inputs=matrix.inputs, rows_at_once=len(workspace)),
            activation=ACTIVATIONS.index(activation),
            accumulate=residual is not None,
            out=out,
            workspace=workspace,
            workspace_rows=len(workspace),
        )
        return out

    def logits(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        return self.linear(x, matrix, norm=norm, adapters=adapters)

    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """A replay skips padding, so the batch is not needed."""
        scores = self.linear(x, experts.router, norm=experts.router_norm or norm)
        out = self._empty(*x.shape) if residual is None else residual
        stacks, count, num_chosen = (experts.up, experts.down), experts.count, experts.num_chosen
        band_floats = max(band_row_floats(self.variant, stack) for stack in stacks)
        product_floats = max(fields.width(stack, count) for stack in stacks)
        most_choices = min(EXPERT_WORKSPACE_BYTES // (4 * (band_floats + product_floats)), count * ROWS_AT_ONCE)
        tokens = min(len(x), max(most_choices // num_chosen, 1))
        self._call(
            "mix_experts",
            len(x),
            x=x,
            norm=fields.of_norm(norm),
            scores=scores,
            count=count,
            num_chosen=num_chosen,
            renormalised=experts.renormalised,
            scales=experts.scales,
            up=fields.of_matrix(experts.up, count),
            down=fields.of_matrix(experts.down, count),
            activation=ACTIVATIONS.index(experts.activation),
            accumulate=residual is not None,
            out=out,
            group_rows=ROWS_AT_ONCE,
            workspace_tokens=tokens,
            choices=self._empty(tokens * num_chosen, 3),
            groups=self._empty(tokens * num_chosen, 3),
            sources=self._empty(tokens * num_chosen),
            bands=self._empty(tokens * num_chosen, band_floats),
            products=self._empty(tokens * num_chosen, product_floats),
        )
        return out

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        self._call(
            "rotate_and_store",
            len(qkv),
            qkv=fields.of_projections(qkv, spec),
            query_norm=fields.of_norm(spec.query_norm),
            key_norm=fields.of_norm(spec.key_norm),
            value_norm=fields.of_value_norm(spec),
            rotary=spec.rotary,
            rotated=0 if spec.rotary is None else spec.rotary.shape[1],
            positions=batch.positions,
            slots=batch.slots,
            cache=fields.of_cache(cache, spec),
        )
        out = self._empty(len(qkv), spec.num_heads * spec.head_size)
        partials = self._empty(PARTIALS_PER_THREAD * self.threads, 2 + spec.head_size)
        window = spec.window or NO_WINDOW
        self._call(
            "attend",
            len(qkv),
            qkv=fields.of_projections(qkv, spec),
            scale=float(spec.scale),
            soft_cap=float(spec.soft_cap or 0),
            sinks=spec.sinks,
            behind=window,
            ahead=1 if spec.causal else window,
            further=batch.ahead if spec.causal and spec.looks_ahead else None,
            cache=fields.of_cache(cache, spec),
            num_sequences=len(batch.context_lengths),
            query_starts=batch.query_starts,
            context_lengths=batch.context_lengths,
            table_starts=batch.table_starts,
            block_table=batch.block_table,
            out=out,
            workspace=self._empty(len(qkv) * spec.group, 2),
            partials=partials,
            num_partials=len(partials),
        )
        return out

    def recur(self, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
        assert batch.states is not None
        out = self._empty(len(qkvz), spec.num_value_heads * spec.value_size)
        self._call(
            "recur",
            len(qkvz),
            qkvz=qkvz,
            steps=steps,
            num_key_heads=spec.num_key_heads,
            num_value_heads=spec.num_value_heads,
            key_size=spec.key_size,
            value_size=spec.value_size,
            convolution=spec.convolution,
            taps=len(spec.convolution),
            decay_rates=spec.decay_rates,
            step_bias=spec.step_bias,
            norm=fields.of_norm(spec.norm),
            **states._asdict(),
            num_sequences=len(batch.context_lengths),
            query_starts=batch.query_starts,
            **batch.states._asdict(),
            out=out,
        )
        return out

    def mask(self, logits: Tensor, masks: Tensor, places: Tensor) -> None:
        self._call("mask", len(logits), logits=logits, vocab_size=logits.shape[1], masks=masks, places=places)

    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        rows, vocab_size = logits.shape
        workspace = self._empty(self.threads, 2, round_up(vocab_size, self.variant.lanes))
        self._call(
            "sample", rows, logits=logits, vocab_size=vocab_size, **draws._asdict(), out=out, workspace=workspace
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = self._empty(*logits.shape)
        self._call("log_softmax", len(logits), logits=logits, vocab_size=logits.shape[1], out=out)
        return out

    def rank(self, scores: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        if count > MAX_RANKED:
            return super().rank(scores, chosen, count)
        rows, vocab_size = scores.shape
        ranks, ids = self._empty(rows).view(torch.int32), self._empty(rows, count).view(torch.int32)
        results = {"ranks": ranks, "best_ids": ids, "best_scores": (best := self._empty(rows, count))}
        self._call("rank", rows, scores=scores, vocab_size=vocab_size, chosen=chosen, count=count, **results)
        return ranks, ids, best

    def _normalize(self, x: Tensor, norm: Norm, out: Tensor, *, accumulate: bool, factor: float = 1.0) -> Tensor:
        """The call's rows stay tokens, since a replay cuts them down to the live ones."""
        self._call(
            "normalize",
            len(x),
            x=x,
            norm=fields.of_norm(norm),
            accumulate=accumulate,
            factor=float(factor),
            out=out,
            size=len(norm.gain),
            runs=x.shape[1] // len(norm.gain),
        )
        return out

    def _pack_into(self, matrix: Matrix, weight: Tensor) -> None:
        if weight.dtype not in DTYPES:
            weight = weight.float()
        self._call(
            "pack",
            matrix.outputs,
            matrix=fields.of_matrix(matrix),
            weight=weight[:1, :1],  # only its address: the strides follow
            weight_dtype=DTYPES.index(weight.dtype),
            output_stride=weight.stride(0),
            input_stride=weight.stride(1),
        )

    def _pack_codes(self, weight: Quantised, bias: Tensor | None, count: int, gated: bool) -> Matrix:
        outputs, inputs = weight.shape
        row_scales, rest = weight.factored()
        order = None if weight.order is None else torch.empty(inputs, dtype=torch.int32).copy_(weight.order)
        encoding = PanelEncoding(
            weight.code, rest.group_size, row_scales.clone(), None, None, order, has_zeros=rest.zeros is not None
        )
        height = outputs // count
        data = self._weights.take(count * quantised_bytes(self.variant, height, inputs, encoding))
        for first, panels in zip(range(0, outputs, height), data.chunk(count), strict=True):
            rows = slice(first, first + height)
            self._call(
                "pack_codes",
                height,
                matrix=fields.of_matrix(Matrix(panels, height, inputs, None, gated, encoding)),
                codes=weight.codes[rows][:1, :1],  # only their address: the strides follow
                output_stride=weight.codes.stride(0),
                input_stride=weight.codes.stride(1),
                row_scales=encoding.row_scales[rows],
                scales=rest.scales[rows].contiguous(),
                zeros=None if rest.zeros is None else rest.zeros[rows].contiguous(),
            )
        return Matrix(data, outputs, inputs, bias, gated, encoding)

    def _adapters(self, adapters: Adapters | None, *, inputs: int, rows_at_once: int, one_hot: bool = False) -> Fields:
        if adapters is None:
            return fields.NO_ADAPTERS
        slots = adapters.slots
        padded_inputs = round_up(inputs, self.variant.lanes)
        ranks = slots.down.shape[1] // padded_inputs  # of all parts, in whole strips
        band_size = ranks if one_hot else padded_inputs + ranks
        workspace = self._empty(self.threads, self.variant.tile_rows, band_size)
        # An odd number of cache lines to a row, so that a column of changes does not crowd into one set of the cache.
        changes = self._empty(rows_at_once, round_up(sum(slots.parts), 32) + 16)
        return fields.of_adapters(adapters, inputs, changes, workspace)

    def _empty(self, *shape: int) -> Tensor:
        recording = recording_on(self._pool)
        return torch.empty(shape, dtype=torch.float32) if recording is None else recording.empty(*shape)

    def _call(self, operation: str, rows: int, **arguments: Tensor | int | float | Fields | None) -> None:
        call = Call(operation, rows, arguments)
        recording = recording_on(self._pool)
        if recording is None:
            self._pool.run_one(call)
        else:
            recording.append(call)
