"""Finds the decoding sequences that begin with the same blocks, so that attention may read those once for all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_LENGTH = 128  # tokens of a prefix
MIN_SAVING = 40_000  # tokens not read again; with fewer, the extra kernels cost more than they save
FULL_GROUP = 16  # sequences. More fill more tiles of queries, each of which reads the prefix again.

Integers = NDArray[np.integer]


class Groups(NamedTuple):
    """The fields of SharedPrefixes, with no padding."""

    members: Integers
    starts: Integers
    lengths: Integers
    table_starts: Integers
    skipped: Integers


def find_groups(block_table: Integers, table_starts: Integers, num_cached: Integers, block_size: int) -> Groups | None:
    """For sequences with these numbers of cached tokens. One block stands for all before it, as its hash does."""
    num_full, first_depth = num_cached // block_size, -(-MIN_LENGTH // block_size)
    (candidates,) = np.nonzero(num_full >= first_depth)
    if len(set(block_table[table_starts[candidates] + first_depth - 1].tolist())) == len(candidates):
        return None

    # Prefixes may nest. Each sequence takes the depth at which its own share of the reading falls the most.
    counts = num_full[candidates] - first_depth + 1
    offsets = counts.cumsum() - counts
    depths = np.arange(counts.sum()) + (first_depth - offsets).repeat(counts)
    blocks = block_table[table_starts[candidates].repeat(counts) + depths - 1]
    holders = np.minimum(np.bincount(blocks)[blocks], FULL_GROUP)
    scores = (depths * (holders - 1) * FULL_GROUP // holders) << 32 | depths
    depth = np.maximum.reduceat(scores, offsets) & 0xFFFFFFFF

    last_blocks = block_table[table_starts[candidates] + depth - 1]
    order = np.argsort(last_blocks, kind="stable")
    _, sizes = np.unique(last_blocks, return_counts=True)
    order, sizes = order[(sizes > 1).repeat(sizes)], sizes[sizes > 1]
    members, starts = candidates[order], np.concatenate([[0], sizes.cumsum()])
    skipped = np.zeros_like(num_cached)
    skipped[members] = depth[order] * block_size
    leaders = members[starts[:-1]]
    if (sizes - 1) @ skipped[leaders] < MIN_SAVING:
        return None
    return Groups(members, starts, skipped[leaders], table_starts[leaders], skipped)
