"""Low-rank adapters: how their slots lie in memory for the reference and on a GPU, and what they add."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tokenmill.kernels.operands import Adapters, AdapterSlots, Factors

RANK_MULTIPLE = 16  # the depth of a tensor core's product


def allocate(
    parts: Sequence[int], inputs: int, num_slots: int, max_rank: int, device: torch.device, dtype: torch.dtype
) -> AdapterSlots:
    """`down` is [slots, parts, rank, inputs] and `up` [slots, outputs, rank]. `ranks` is each slot's largest."""
    rank = max_rank + -max_rank % RANK_MULTIPLE
    return AdapterSlots(
        tuple(parts),
        down=torch.zeros(num_slots, len(parts), rank, inputs, device=device, dtype=dtype),
        up=torch.zeros(num_slots, sum(parts), rank, device=device, dtype=dtype),
        gains=torch.ones(num_slots, sum(parts), device=device, dtype=torch.float32),
        ranks=torch.zeros(num_slots, device=device, dtype=torch.int32),
    )


def fill(slots: AdapterSlots, slot: int, factors: Sequence[Factors | None]) -> None:
    slots.ranks[slot : slot + 1].fill_(max((len(each.down) for each in factors if each), default=0))
    slots.down[slot].zero_()
    slots.up[slot].zero_()
    slots.gains[slot].fill_(1)
    for part, (each, (start, end)) in enumerate(zip(factors, pairwise(slots.part_bounds), strict=True)):
        if each is not None:
            slots.down[slot, part, : len(each.down)].copy_(each.down, non_blocking=True)
            slots.up[slot, start:end, : len(each.down)].copy_(each.up, non_blocking=True)
            if each.gains is not None:
                slots.gains[slot, start:end].copy_(each.gains, non_blocking=True)


def adapted(product: Tensor, adapters: Adapters, shrink: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """gains * (product + up @ down @ x), in place. `shrink` gives x @ down.T for a mask of tokens and a `down`."""
    slots, token_slots = adapters.slots, adapters.routing.token_slots[: len(product)]
    for slot in set(token_slots.tolist()) - {-1}:
        own = token_slots == slot
        changes = [
            shrink(own, down).float() @ slots.up[slot, start:end].float().T
            for down, (start, end) in zip(slots.down[slot], pairwise(slots.part_bounds), strict=True)
        ]
        product[own] = ((product[own] + torch.cat(changes, dim=1)) * slots.gains[slot]).to(product.dtype)
    return product
