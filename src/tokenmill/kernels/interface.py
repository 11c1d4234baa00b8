"""The operations that a device must supply. `reference/` defines what each computes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from tokenmill.config.model import Activation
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


class Recorder:
    """Runs a part of the step, and may record its kernels to replay them later without Python. This one never does."""

    def padded(self, rows: int) -> int:
        """How many rows the tensors of a call must have, so that a few recordings serve every size."""
        return rows

    def run(self, key: Hashable, rows: int, part: Callable[[], object]) -> None:
        """Does what `part` does, which must leave its results in tensors that were there before.

        Calls with one key must do the same kernel operations, and nothing else, on the same memory. Only the first
        `rows` rows of any tensor matter.
        """
        part()

    def forget(self) -> None:
        """Drops the recordings, and the memory that they work in."""


class Kernels(ABC):
    """One device's operations. Activations are contiguous [tokens, size] tensors, and indices are int32."""

    description: str  # for the start-up line
    device: torch.device
    dtype: torch.dtype  # of matrices, and by default of the cache
    activation_dtype: torch.dtype
    reads_prefixes_once = False  # whether Batch.shared is worth finding
    # Adapters undo fusions, which changes the last bits of the tokens that have none. Where that may not depend on the
    # batch, an engine with adapter slots gives every step a routing.
    routes_every_step = False

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context for loading and running a model, whatever the caller's own torch settings are."""
        is_autocast = torch.is_autocast_enabled(self.device.type)  # as in a training loop; asking is the cheaper
        with torch.inference_mode(), torch.autocast(self.device.type, enabled=False) if is_autocast else nullcontext():
            yield

    def between_kernels(self) -> AbstractContextManager[None]:
        """The context for a part of the step that mixes kernels with small operations of torch's own."""
        return nullcontext()

    def recorder(self) -> Recorder:
        return Recorder()

    def trim(self) -> None:  # noqa: B027
        """Gives the system the memory that no tensor uses."""

    def close(self) -> None:  # noqa: B027  (most kernels hold only tensors)
        """Gives back what the garbage collector would not."""

    @abstractmethod
    def pack(self, weight: Tensor | Quantised, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Copies an [outputs, inputs] weight of any float dtype and strides, from the CPU or this device.

        A quantised one keeps its codes, at their own number of bits.
        """

    @abstractmethod
    def pack_stack(self, weight: Tensor | Quantised, bias: Tensor | None, count: int, *, gated: bool = False) -> Matrix:
        """As `pack`, for the rows of `count` experts' matrices, one after another. Only `mix_experts` takes it."""

    @abstractmethod
    def allocate_adapters(
        self, matrix: Matrix, parts: Sequence[int], num_slots: int, max_rank: int, *, table: bool = False
    ) -> AdapterSlots:
        """Empty slots. With `table` they are for `embed`: each row is an input, and the columns are the one part."""

    @abstractmethod
    def fill_slot(self, slots: AdapterSlots, slot: int, factors: Sequence[Factors | None]) -> None:
        """Replaces all that the slot held, in place, after the work that is queued. A part with None gets no change."""

    @abstractmethod
    def allocate_cache(
        self, spec: AttentionSpec, num_blocks: int, block_size: int, dtype: torch.dtype | None = None
    ) -> KVCache:
        """Uninitialised blocks, each of 2 * block_size * num_kv_heads * head_size numbers.

        `dtype` is the kernels' own, float8_e4m3fn or float8_e5m2.
        """

    @abstractmethod
    def allocate_states(self, spec: DeltaSpec, num_slots: int, dtype: torch.dtype) -> States:
        """Uninitialised. `dtype` is the matrices': float32, or on a GPU also the activations'."""

    @abstractmethod
    def fill_pending(self, token_ids: Tensor, drawn: Tensor) -> None:
        """Replaces each pending_token(i) with drawn[i], or with 0 where that is NO_TOKEN."""

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, adapters: Adapters | None = None) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once."""

    @abstractmethod
    def take_rows(self, x: Tensor, rows: Tensor, out: Tensor) -> None:
        """out[i] = x[rows[i]]"""

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Adds y to x in place, and returns x."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float, *, soft_cap: float | None = None) -> Tensor:
        """Multiplies activations or logits in place, then caps them as AttentionSpec says, and returns x."""

    @abstractmethod
    def multiply(self, x: Tensor, y: Tensor, columns: range, *, sigmoid: bool = False) -> Tensor:
        """Multiplies x in place by those columns of y, or by their sigmoids. They are as many as x has, or one."""

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def add_normalized(self, residual: Tensor, x: Tensor, norm: Norm, *, factor: float = 1.0) -> Tensor:
        """Makes the residual (residual + norm(x)) * factor in place, and returns it."""
        return self.scale(self.add(residual, self.normalize(x, norm)), factor)

    @abstractmethod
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
        """activation(norm(x) @ matrix.T + bias), added to `residual` in place if there is one.

        A gated matrix needs an activation, and gives activation(gates) * values. `residual` is never `x`.
        Each token's adapter changes the product, before the bias, as Factors says.
        Which of these steps share a kernel is the device's affair.
        """

    @abstractmethod
    def logits(
        self, x: Tensor, matrix: Matrix, *, norm: Norm | None = None, adapters: Adapters | None = None
    ) -> Tensor:
        """As `linear`, in float32."""

    @abstractmethod
    def mix_experts(
        self, x: Tensor, experts: Experts, batch: Batch, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of what each token's experts make of norm(x), added to `residual` in place if there is one.

        A token takes the experts with the highest scores, and among equals the first. `residual` may be `x`.
        """

    @abstractmethod
    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        """Normalises and rotates queries and keys, stores keys and values, and attends.

        `qkv` is [tokens, sum(spec.widths)] and may be overwritten. The result is [tokens, num_heads * head_size].
        """

    @abstractmethod
    def recur(self, qkvz: Tensor, steps: Tensor, spec: DeltaSpec, states: States, batch: Batch) -> Tensor:
        """Convolves, runs the delta rule from and into the slots of `batch.states`, normalises and gates.

        A row of `qkvz` has every head's query, then their keys, values and gates. One of `steps` has each value head's
        strength of writing, then each one's step of decay. The result is [tokens, num_value_heads * value_size].
        """

    @abstractmethod
    def mask(self, logits: Tensor, masks: Tensor, places: Tensor) -> None:
        """Sets logits[r, t] to -inf where bit t % 32 of masks[places[r], t // 32] is 0, unless places[r] is -1."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, out: Tensor) -> None:
        """Writes one token id for each row of float32 logits, or NO_TOKEN. The logits are left as they are."""

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Of each row of float32 logits. It is never recorded."""
        return logits.log_softmax(dim=1)

    def rank(self, scores: Tensor, chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each row: the rank of its `chosen` score, from 1, and the ids and the scores of its `count` best.

        `count` is at most a row's length. It is never recorded.
        """
        best = scores.topk(count)
        return (scores > chosen[:, None]).sum(dim=1) + 1, best.indices, best.values
