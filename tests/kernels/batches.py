"""Builds the kernels' operands from plain lists."""

from itertools import accumulate

import torch

from tokenmill.kernels.operands import Batch, Draws, SharedPrefixes


def ints(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def make_batch(runs, tables, block_size, device, *, num_decoding=0, padding=0):
    """`runs` holds each sequence's range of positions, and `tables` its blocks."""
    positions = [position for run in runs for position in run]
    slots = [
        table[p // block_size] * block_size + p % block_size
        for run, table in zip(runs, tables, strict=True)
        for p in run
    ]
    query_starts = list(accumulate(map(len, runs), initial=0))
    table_starts = list(accumulate(map(len, tables), initial=0))[:-1]
    return Batch(
        token_ids=ints([0] * (len(positions) + padding), device),
        positions=ints(positions + [0] * padding, device),
        slots=ints(slots + [-1] * padding, device),
        query_starts=ints(query_starts + query_starts[-1:] * padding, device),
        context_lengths=ints([run.stop for run in runs] + [0] * padding, device),
        table_starts=ints(table_starts + [0] * padding, device),
        block_table=ints([block for table in tables for block in table], device),
        num_decoding=ints([num_decoding], device),
        has_prefill=num_decoding < len(runs),
    )


def make_shared(groups, batch):
    """Each group is its sequences, and the length of their common prefix."""
    count, table_starts = len(batch.context_lengths), batch.table_starts.tolist()
    members = [member for members, _ in groups for member in members]
    skipped = {member: length for members, length in groups for member in members}
    fields = (
        members,
        [*accumulate((len(members) for members, _ in groups), initial=0), *[len(members)] * (count - len(groups))],
        [length for _, length in groups],
        [table_starts[members[0]] for members, _ in groups],
        [skipped.get(sequence, 0) for sequence in range(count)],
    )
    return SharedPrefixes(*(ints(field + [0] * (count - len(field)), batch.slots.device) for field in fields))


def make_draws(rows, device):
    """Each row is a dict of the settings that are not neutral."""

    def column(name, default, dtype):
        return torch.tensor([row.get(name, default) for row in rows], dtype=dtype, device=device)

    floats = [
        column(name, default, torch.float32) for name, default in (("temperature", 1), ("top_p", 1), ("min_p", 0))
    ]
    return Draws(*floats, *(column(name, 0, torch.int32) for name in ("top_k", "seed_low", "seed_high", "position")))
