"""Which decoding sequences are told to read a prefix together."""

import random

import numpy as np

from tokenmill.runner.sharing import find_groups

BLOCK_SIZE = 16


def groups_of(tables, num_cached):
    """Each group's members, and its length in blocks."""
    table_starts = np.cumsum([0, *map(len, tables)])[:-1]
    block_table = np.concatenate(tables).astype(np.int32)
    groups = find_groups(block_table, table_starts, np.array(num_cached), BLOCK_SIZE)
    if groups is None:
        return []
    found, skipped = [], [0] * len(tables)
    for members, length, start in zip(
        np.split(groups.members, groups.starts[1:-1]), groups.lengths, groups.table_starts, strict=True
    ):
        prefix = block_table[start:][: length // BLOCK_SIZE].tolist()
        assert len(members) > 1 and length % BLOCK_SIZE == 0
        for member in members:
            assert tables[member][: len(prefix)] == prefix and length <= num_cached[member] and not skipped[member]
            skipped[member] = length
        found.append((sorted(members.tolist()), len(prefix)))
    assert groups.skipped.tolist() == skipped
    return sorted(found)


def tree(*levels):
    """The tables of the leaves. Each level is its number of branches, and their length in blocks."""
    tables, blocks = [[]], iter(range(10**6))
    for branches, length in levels:
        tables = [table + [next(blocks) for _ in range(length)] for table in tables for _ in range(branches)]
    return tables, [len(table) * BLOCK_SIZE - 1 for table in tables]


def test_nothing_is_grouped_where_little_is_shared():
    assert groups_of(*tree((40, 200))) == []
    assert groups_of(*tree((1, 7), (1000, 2))) == []
    assert groups_of(*tree((1, 100), (3, 2))) == []


def test_of_nested_prefixes_the_one_that_saves_more_is_taken():
    assert groups_of(*tree((1, 125), (20, 10), (2, 3))) == [(list(range(40)), 125)]
    assert groups_of(*tree((1, 10), (3, 400), (4, 3))) == [(list(range(first, first + 4)), 410) for first in (0, 4, 8)]


def test_groups_are_true_to_any_tables():
    rng, num_groups = random.Random(0), 0
    for _ in range(60):
        tables, _ = tree(*((rng.randint(1, 5), rng.choice([1, 7, 8, 60, 300])) for _ in range(3)))
        tables = [table[: rng.choice([len(table), rng.randint(1, len(table))])] for table in tables]
        rng.shuffle(tables)
        num_groups += len(groups_of(tables, [len(table) * BLOCK_SIZE - rng.randint(1, BLOCK_SIZE) for table in tables]))
    assert num_groups > 50
