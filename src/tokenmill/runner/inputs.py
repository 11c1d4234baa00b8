"""A plan as tensors, in one buffer that a recorded step reads and one copy fills."""

import struct
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import Batch, Draws, Routing, SharedPrefixes, StateSlots
from tokenmill.kernels.routing import RoutingLayout
from tokenmill.layers.rotary import Rotary
from tokenmill.plan import Chunk, Limits, Plan
from tokenmill.runner.images import shift_positions
from tokenmill.runner.routing import routing_layout, slots_of
from tokenmill.runner.sharing import find_groups

ALIGNMENT = 4  # words. Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
DRAW = struct.Struct("=fffiQi")  # one row of Draws, in the order of its fields
DRAW_WORDS = len(Draws._fields)
SHARED_FIELDS = tuple(f"shared_{name}" for name in SharedPrefixes._fields)

Words = NDArray[np.int32]


class BodyShape(NamedTuple):
    """All that decides which kernels a step's body runs, and on which memory."""

    tokens: int  # padded
    has_prefill: bool
    routed: bool
    shares_prefixes: bool


def _aligned(words: int) -> int:
    return -(-words // ALIGNMENT) * ALIGNMENT


def lay_out(sizes: dict[str, int]) -> tuple[dict[str, slice], int]:
    """Where fields of so many words lie, one after another and aligned, and how many words all take."""
    *starts, end = accumulate(map(_aligned, sizes.values()), initial=0)
    return {name: slice(start, start + size) for (name, size), start in zip(sizes.items(), starts, strict=True)}, end


@cache
def _batch_layout(
    tokens: int, sequences: int, draws: int, routing_words: int, groups: int, has_states: bool
) -> dict[str, slice]:
    """Where each field of a batch of this padded size lies. The block table takes whatever follows."""
    sizes = {"token_ids": tokens, "positions": tokens, "slots": groups * _aligned(tokens)}
    sizes |= dict.fromkeys(("context_lengths", "table_starts"), sequences)
    sizes |= dict.fromkeys(("query_starts", *SHARED_FIELDS), sequences + 1)
    sizes |= {"sampled_tokens": draws, "num_decoding": 1, "routing": routing_words}
    sizes |= {"state_reads": sequences, "state_writes": tokens} if has_states else {}
    layout, end = lay_out(sizes)
    return layout | {"block_table": slice(end, None)}


def _table_words(limits: Limits) -> int:
    """The most in one group's table."""
    return _aligned(limits.max_num_seqs * -(-limits.max_model_len // limits.block_size))


def table_bytes(limits: Limits) -> int:
    """What the tables of several groups take on the device, as they arrive and once they are apart."""
    return 2 * 4 * limits.num_groups * _table_words(limits) if limits.num_groups > 1 else 0


class StepInputs:
    """The buffer holds the draws, then the batch. The draws end, and the batch begins, at one fixed word.

    So the addresses that the body reads depend only on its padded tokens, those that the head reads only on its
    padded rows, and all that a step uses is one short range. Nothing is kept from step to step: even the block
    tables are sent again, at 4 bytes for each block of many kilobytes that attention reads.

    A step with adapters is *routed*: the head's routing lies before the draws, and the body's within the batch.

    The table arrives as chunks have it, [blocks, groups]. If there are several groups, the device then copies each
    one's column to a fixed place of its own.
    """

    def __init__(self, limits: Limits, max_tokens: int, max_rows: int, rotary: Rotary | None, kernels: Kernels):
        self._limits = limits
        self._max_draws = limits.max_draws
        self._rotary = rotary
        self._finds_prefixes = kernels.reads_prefixes_once and limits.prefix_caching and limits.windows[0] is None
        self._num_groups = groups = limits.num_groups
        self._strides = np.array(limits.strides, np.int32) if limits.strides else None
        self._has_states = limits.num_state_slots > 0
        routed = limits.num_adapter_slots > 0
        self._always_routed = routed and kernels.routes_every_step
        # A smaller step may have smaller tiles, but never needs more words than the largest.
        self._middle = self._head_words(max_rows, routed)
        words = self._middle + self._layout(max_tokens, routed)["block_table"].start + groups * _table_words(limits)
        self._buffer = torch.empty(words, dtype=torch.int32, device=kernels.device)
        self._tables = self._buffer.new_empty(groups, _table_words(limits)) if groups > 1 else None

    def send(self, plan: Plan, tokens: int, drawing: Sequence[Chunk], rows: int) -> BodyShape:
        """Queues the copy of a step that is padded to `tokens` and `rows`."""
        chunks, routed = plan.chunks, bool(plan.adapter_slots) or self._always_routed
        layout = self._layout(tokens, routed)
        block_table = np.frombuffer(b"".join([chunk.blocks for chunk in chunks]), np.int32)
        if self._strides is not None:
            block_table = (block_table.reshape(-1, self._num_groups) * self._strides).ravel()
        head_words, batch_words = self._head_words(rows, routed), layout["block_table"].start + len(block_table)
        staging = torch.empty(
            head_words + batch_words, dtype=torch.int32, device="cpu", pin_memory=self._buffer.is_cuda
        )
        words = staging.numpy()
        words.fill(0)
        fields = {name: words[head_words:][span] for name, span in layout.items()}
        _write_draws(words[head_words - DRAW_WORDS * _aligned(rows) : head_words].reshape(DRAW_WORDS, -1), drawing)
        fields["block_table"][:] = block_table
        block_table = block_table.reshape(-1, self._num_groups)
        self._write_batch(fields, plan, block_table)
        if self._has_states:
            _write_state_slots(fields, chunks)
        shares_prefixes = self._finds_prefixes and _write_shared_prefixes(fields, block_table, self._limits.block_size)
        if routed:
            token_slots = slots_of(chunks, plan.adapter_slots).repeat([len(chunk.token_ids) for chunk in chunks])
            self._routing(tokens).write(fields["routing"], token_slots)
            self._routing(rows).write(words, slots_of(drawing, plan.adapter_slots))
        self._buffer[self._middle - head_words : self._middle + batch_words].copy_(staging, non_blocking=True)
        if self._tables is not None:
            arrived = self._buffer[self._middle + layout["block_table"].start : self._middle + batch_words]
            self._tables[:, : len(block_table)].copy_(arrived.view(block_table.shape).T)
        return BodyShape(tokens, not chunks[-1].decoding, routed, shares_prefixes)

    def batch(self, shape: BodyShape) -> tuple[Batch, Tensor]:
        """The batch, which reaches layers through `for_groups`, and for each draw the token whose state it needs."""
        tokens, has_prefill, routed, shares_prefixes = shape
        fields = {name: self._buffer[self._middle :][span] for name, span in self._layout(tokens, routed).items()}
        sampled_tokens, routing_words = fields.pop("sampled_tokens"), fields.pop("routing")
        routing = self._routing(tokens).view(routing_words) if routed else None
        prefixes = SharedPrefixes(*map(fields.pop, SHARED_FIELDS))
        shared = prefixes if shares_prefixes else None
        states = StateSlots(fields.pop("state_reads"), fields.pop("state_writes")) if self._has_states else None
        batch = Batch(**fields, has_prefill=has_prefill, routing=routing, shared=shared, states=states, memo={})
        return batch, sampled_tokens

    def for_groups(self, batch: Batch) -> list[Batch]:
        """The batch as each group's layers are to see it."""
        slots = batch.slots.view(self._num_groups, -1)[:, : len(batch.token_ids)]
        tables = [batch.block_table] if self._tables is None else self._tables
        return [
            replace(batch, slots=slots[group], block_table=tables[group], shared=None if window else batch.shared)
            for group, window in enumerate(self._limits.windows)
        ]

    def draws(self, rows: int, count: int) -> Draws:
        """The first `count` draws of a step that was padded to `rows`."""
        fields = self._buffer[self._middle - DRAW_WORDS * _aligned(rows) : self._middle].view(DRAW_WORDS, -1)[:, :count]
        return Draws(*fields[:3].view(torch.float32), *fields[3:])

    def head_routing(self, rows: int, routed: bool) -> Routing | None:
        """For the draws of a step that was padded to `rows`."""
        if not routed:
            return None
        return self._routing(rows).view(self._buffer[self._middle - self._head_words(rows, routed) :])

    def _head_words(self, rows: int, routed: bool) -> int:
        return DRAW_WORDS * _aligned(rows) + (_aligned(self._routing(rows).num_words) if routed else 0)

    def _routing(self, tokens: int) -> RoutingLayout:
        return routing_layout(tokens, self._limits.num_adapter_slots)

    def _layout(self, tokens: int, routed: bool) -> dict[str, slice]:
        routing_words = self._routing(tokens).num_words if routed else 0
        sequences, draws = min(tokens, self._limits.max_num_seqs), min(tokens, self._max_draws)
        return _batch_layout(tokens, sequences, draws, routing_words, self._num_groups, self._has_states)

    def _write_batch(self, fields: dict[str, Words], plan: Plan, block_table: Words) -> None:
        chunks, block_size, num_sequences = plan.chunks, self._limits.block_size, len(plan.chunks)
        token_ids = np.frombuffer(b"".join([chunk.token_ids for chunk in chunks]), np.int32)
        num_tokens = len(token_ids)
        query_lengths = np.array([len(chunk.token_ids) for chunk in chunks])
        query_ends = query_lengths.cumsum()
        context_lengths = query_lengths + [chunk.start for chunk in chunks]
        table_lengths = -(-context_lengths // block_size)
        table_starts = table_lengths.cumsum() - table_lengths
        positions = np.arange(num_tokens) + (context_lengths - query_ends).repeat(query_lengths)
        pages = block_table.take(table_starts.repeat(query_lengths) + positions // block_size, axis=0)
        sampled_tokens = query_ends[[chunk.samples for chunk in chunks]] - 1
        if plan.num_drafts:
            lasts = zip(sampled_tokens.tolist(), [chunk for chunk in chunks if chunk.samples], strict=True)
            sampled_tokens = np.array([at for last, chunk in lasts for at in range(last - chunk.num_drafts, last + 1)])

        fields["token_ids"][:num_tokens] = token_ids
        fields["positions"][:num_tokens] = positions
        slots = fields["slots"].reshape(self._num_groups, -1)
        slots[:, :num_tokens] = pages.T * block_size + positions % block_size
        slots[:, num_tokens:] = -1
        fields["query_starts"][1 : num_sequences + 1] = query_ends
        fields["query_starts"][num_sequences + 1 :] = num_tokens
        fields["context_lengths"][:num_sequences] = context_lengths
        fields["table_starts"][:num_sequences] = table_starts
        fields["sampled_tokens"][: len(sampled_tokens)] = sampled_tokens
        fields["num_decoding"][0] = [chunk.decoding for chunk in chunks].count(True)
        if self._rotary is not None and self._rotary.depends_on_prompt:
            _redirect_stretched_prompts(fields["positions"], chunks, self._rotary)
        if self._rotary is not None and self._rotary.has_image_positions:
            shift_positions(fields["positions"], chunks, self._rotary)
        if self._rotary is not None and self._rotary.first_long_row:
            is_long = np.repeat([chunk.is_long for chunk in chunks], query_lengths)
            fields["positions"][:num_tokens] += is_long * self._rotary.first_long_row


def _write_state_slots(fields: dict[str, Words], chunks: Sequence[Chunk]) -> None:
    uses = [chunk.states for chunk in chunks if chunk.states is not None]
    assert len(uses) == len(chunks)
    reads, writes, starts = fields["state_reads"], fields["state_writes"], fields["query_starts"]
    reads[:], writes[:] = -1, -1
    reads[: len(uses)], writes[starts[1 : len(uses) + 1] - 1], earlier = zip(*uses, strict=True)
    for sequence in compress(range(len(uses)), earlier):
        for index, slot in earlier[sequence]:
            writes[starts[sequence] + index] = slot


def _write_shared_prefixes(fields: dict[str, Words], block_table: Words, block_size: int) -> bool:
    """Returns whether there are any. What the first group of layers shares, every group with no window has alike."""
    count = fields["num_decoding"][0]
    if count < 2:
        return False
    table_starts, num_cached = fields["table_starts"][:count], fields["context_lengths"][:count] - 1
    groups = find_groups(block_table[:, 0], table_starts, num_cached, block_size)
    if groups is None:
        return False
    fields["shared_starts"][:] = len(groups.members)
    for name, values in zip(SHARED_FIELDS, groups, strict=True):
        fields[name][: len(values)] = values
    return True


def _write_draws(fields: Words, drawing: Sequence[Chunk]) -> None:
    """`fields` is [DRAW_WORDS, rows]. Padding rows stay zero, which is greedy."""
    rows = []
    for chunk in drawing:
        how = chunk.job.sampling
        rows.append(DRAW.pack(how.temperature, how.top_p, how.min_p, how.top_k, how.seed, chunk.end))
    fields[:, : len(rows)] = np.frombuffer(b"".join(rows), np.int32).reshape(-1, DRAW_WORDS).T


def _redirect_stretched_prompts(positions: Words, chunks: Sequence[Chunk], rotary: Rotary) -> None:
    first = 0
    for chunk in chunks:
        prompt_length = len(chunk.job.prompt_token_ids)
        if chunk.start < prompt_length and rotary.is_stretched(prompt_length):
            rows = rotary.lend_rows(first, range(chunk.start, min(chunk.end, prompt_length)), prompt_length)
            positions[first : first + len(rows)] = rows
        first += len(chunk.token_ids)
