"""What the kernels work on.

Four units, never to be confused: a *token* is a row of the step's activations; a *sequence* is one job's run of
tokens in the step; a *block* holds the keys and values of `block_size` consecutive tokens of a sequence; a *slot* is
one token's place in the cache, `block * block_size + offset`.
"""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tokenmill.config.model import ExpertActivation
from tokenmill.kernels.quantised import Code


@dataclass(frozen=True)
class Encoding:
    """What turns a packed matrix's codes into weights: `Quantised.factored`, in the layout of the kernels."""

    code: Code
    group_size: int
    row_scales: Tensor  # float32 [outputs]
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None  # int32 [inputs]: column k of the codes meets input order[k]
    fp8_inputs: bool = False


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the kernels that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # as those kernels laid it out
    gated: bool = False  # the outputs are two halves: gates, then the values that they multiply
    encoding: Encoding | None = None  # with it, `data` holds codes


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each token takes a few. `up` and `down` are *stacks*: each expert's rows, in turn."""

    router: Matrix  # [count, hidden size], of floats
    up: Matrix  # [count * 2 * inner size, hidden size]: each expert's gates, then its values
    down: Matrix  # [count * hidden size, inner size]
    activation: ExpertActivation
    num_chosen: int
    renormalised: bool  # the softmax of the router's scores is over the chosen experts, and not over all
    router_norm: "Norm | None" = None  # for the router's input, in the place of the experts' own
    scales: Tensor | None = None  # float32 [count]: each multiplies its expert's weight, after the softmax

    @property
    def count(self) -> int:
        return self.router.outputs


class Factors(NamedTuple):
    """One adapter's change to one module: its product y becomes gains * (y + up @ down @ x), before any bias.

    They are on the CPU, of any float dtype and strides. For an embedding, x is a token's one-hot vector.
    """

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank], with the adapter's scale in it
    gains: Tensor | None = None  # [outputs]: DoRA's


@dataclass(frozen=True)
class AdapterSlots:
    """Room for several adapters' Factors for one matrix, in the layout of the kernels that allocated it."""

    parts: tuple[int, ...]  # the outputs of each module that is stacked in the matrix; each has factors of its own
    down: Tensor
    up: Tensor
    gains: Tensor
    ranks: Tensor  # int32

    @property
    def part_bounds(self) -> tuple[int, ...]:
        return tuple(accumulate(self.parts, initial=0))


class Routing(NamedTuple):
    """Which adapter slot each token uses, as int32 tensors on the device. Slot -1 is no adapter.

    Each token that is not padding is also in one *tile*, whose tokens share a slot. A tile's tokens ascend, and -1
    fills the places after them. The tiles in use come first, in order of slot; the others hold only -1.
    """

    token_slots: Tensor  # [tokens]
    tile_slots: Tensor  # [tiles]
    tile_tokens: Tensor  # [tiles, 16 or 64]


class Adapters(NamedTuple):
    slots: AdapterSlots
    routing: Routing


@dataclass(frozen=True)
class Norm:
    """Normalisation over the last dimension: RMSNorm, or with `centered` LayerNorm.

    For `normalize` and `add_normalized`, a row may be several runs as long as the gain, each normalised on its own.
    """

    gain: Tensor  # [size], of the activation dtype, as is the bias
    eps: float
    bias: Tensor | None = None
    centered: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    """Everything between a layer's fused projection of queries, keys and values, and its output projection."""

    num_heads: int
    num_kv_heads: int  # divides num_heads; query head h reads key head h // (num_heads // num_kv_heads)
    head_size: int  # even, at most 512
    scale: float
    # float32 [positions, rotated]: cosines, then sines. Channel i pairs with i + rotated / 2; the rest do not turn.
    rotary: Tensor | None = None
    query_norm: Norm | None = None  # over each head, before the rotation; of the same kind as the key's
    key_norm: Norm | None = None  # goes with query_norm, unless there are no keys
    normed_values: bool = False  # by an RMSNorm with no gain, and key_norm's eps
    # With "qk", the values are the keys as they come. With "q", an earlier layer of the step has stored both.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # each head of queries is followed by as many gates, whose sigmoids multiply its result
    window: int | None = None  # a query at p sees only keys after p - window
    causal: bool = True  # otherwise it sees later keys too: those before p + window, or all
    looks_ahead: bool = False  # though causal, it sees the later keys that Batch.ahead allows
    soft_cap: float | None = None  # a scaled score s becomes soft_cap * tanh(s / soft_cap)
    sinks: Tensor | None = None  # float32 [num_heads]: one more score in each head's softmax, whose value is zero
    # An FP8 cache holds keys and values divided by these, which a checkpoint may have calibrated. Others ignore them.
    key_scale: float = 1.0
    value_scale: float = 1.0

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of a token's queries with their gates, its keys and its values, as they come."""
        keys, values = (self.num_kv_heads * self.head_size * (part in self.projections) for part in "kv")
        return self.num_heads * self.head_size * (1 + self.gated), keys, values


@dataclass(frozen=True)
class DeltaSpec:
    """Everything between a Gated DeltaNet's projections and its output projection. reference/delta.py defines it."""

    num_key_heads: int  # divides num_value_heads; value head h reads key head h // (num_value_heads // num_key_heads)
    num_value_heads: int
    key_size: int  # of a head; both sizes are at most 128
    value_size: int
    convolution: Tensor  # float32 [2 to 4, channels] over queries, keys and values; the last row meets the token itself
    decay_rates: Tensor  # float32 [num_value_heads]
    step_bias: Tensor  # the same
    norm: Norm  # an RMSNorm over each head's result

    @property
    def group(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def head_channels(self) -> int:
        """Those that one value head convolves: its query's, its key's and its own."""
        return 2 * self.key_size + self.value_size


class States(NamedTuple):
    """One recurrent layer's *state slots*, in the layout of the kernels that allocated them. They may hold anything.

    Each value head has its own copy of what its group's convolution needs, so that heads never meet.
    """

    matrices: Tensor  # [slots, num_value_heads, ...]: key_size * value_size numbers each
    tails: Tensor  # [slots, num_value_heads, width - 1, head_channels]: the last tokens' inputs, as activations


class StateSlots(NamedTuple):
    """Where recurrent layers find and leave their states, as int32 tensors.

    No sequence writes a slot that another sequence of the step reads or writes. Only its last token may overwrite the
    slot that it read.
    """

    reads: Tensor  # [sequences] the state before its first token, from an earlier step; -1 is an empty past
    writes: Tensor  # [tokens] where the state after each token goes, or -1


class CacheKind(NamedTuple):
    block_size: int
    dtype: torch.dtype


class KVCache(NamedTuple):
    """One layer's blocks, in the layout of the kernels that allocated them. Unused slots may hold anything."""

    keys: Tensor  # [blocks, ...]
    values: Tensor
    block_size: int  # a multiple of 16

    @property
    def is_fp8(self) -> bool:
        return self.keys.dtype.itemsize == 1


class SharedPrefixes(NamedTuple):
    """*Groups* of decoding sequences that begin with the same blocks, as int32 tensors. Padding groups are empty."""

    members: Tensor  # [sequences] group by group
    starts: Tensor  # [sequences + 1] group g has members[starts[g] : starts[g + 1]]
    lengths: Tensor  # [sequences] of each group's prefix, in tokens: whole blocks that earlier steps computed
    table_starts: Tensor  # [sequences] where each group's blocks begin in block_table
    skipped: Tensor  # [sequences] for each sequence, the length of its group's prefix, or 0


@dataclass(frozen=True)
class Batch:
    """One step's sequences, as int32 tensors on the device.

    A recorded step is replayed with new contents in the same tensors, so kernels read all of this from memory, and
    the tensors may be longer than their contents. Padding tokens have id 0, position 0 and slot -1; their rows of
    any result are undefined. Padding sequences are empty.
    """

    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens] rows of the rotary or position table; masks go by context_lengths instead
    slots: Tensor  # [tokens] where each token's key and value go
    query_starts: Tensor  # [sequences + 1] sequence s has tokens query_starts[s] to query_starts[s + 1]
    context_lengths: Tensor  # [sequences] its tokens in the cache, this step's included, which are the last
    table_starts: Tensor  # [sequences] where its blocks begin in block_table
    block_table: Tensor  # every sequence's blocks, end to end
    # [1] how many of the first sequences are decoding: one token, and a context that earlier steps computed.
    # The others may read slots that any sequence of this step writes.
    num_decoding: Tensor
    has_prefill: bool  # whether any sequence may be other than decoding
    routing: Routing | None = None  # None where no token has an adapter
    shared: SharedPrefixes | None = None  # only a hint: it says nothing that the block table does not
    states: StateSlots | None = None  # for a model with recurrent layers
    ahead: Tensor | None = None  # [tokens] how many later tokens of its sequence, all in this step, are of its image
    memo: dict[Any, Any] = field(default_factory=dict)  # what kernels derive from the above, once for all layers


class Draws(NamedTuple):
    """How to sample each row of logits. Every tensor is [rows], contiguous."""

    temperature: Tensor  # float32; 0 is greedy
    top_p: Tensor  # float32; 1 is off
    min_p: Tensor  # float32; 0 is off
    top_k: Tensor  # int32; 0 is off
    seed_low: Tensor  # int32: the seed's bits
    seed_high: Tensor
    position: Tensor  # int32: of the token to be drawn
