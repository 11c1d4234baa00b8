"""What the kernels work on.

Four units, never to be confused: a *token* is a row of the step's activations; a *sequence* is one job's run of
tokens in the step; a *block* holds the keys and values of `block_size` consecutive tokens of a sequence; a *slot* is
one token's place in the cache, `block * block_size + offset`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], in the layout of the kernels that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None  # as those kernels laid it out
    gated: bool = False  # the outputs are two halves: gates, then the values that they multiply


@dataclass(frozen=True)
class Norm:
    """Normalisation over the last dimension: RMSNorm, or with `centered` LayerNorm."""

    gain: Tensor  # [size], of the activation dtype, as is the bias
    eps: float
    bias: Tensor | None = None
    centered: bool = False


@dataclass(frozen=True)
class AttentionSpec:
    """Everything between a layer's fused projection of queries, keys and values, and its output projection."""

    num_heads: int
    num_kv_heads: int  # divides num_heads; query head h reads key head h // (num_heads // num_kv_heads)
    head_size: int  # even, at most 256
    scale: float
    # float32 [positions, rotated]: cosines, then sines. Channel i pairs with i + rotated / 2; the rest do not turn.
    rotary: Tensor | None = None
    query_norm: Norm | None = None  # over each head, before the rotation; both or neither, and of the same kind
    key_norm: Norm | None = None
    window: int | None = None  # a query at p sees only keys after p - window
    causal: bool = True  # otherwise it sees later keys too: those before p + window, or all

    @property
    def group(self) -> int:
        return self.num_heads // self.num_kv_heads


class KVCache(NamedTuple):
    """One layer's blocks, in the layout of the kernels that allocated them. Unused slots may hold anything."""

    keys: Tensor  # [blocks, ...]
    values: Tensor
    block_size: int  # a multiple of 16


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
