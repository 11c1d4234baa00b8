"""A dimension of a matrix, and the part of it that this rank holds."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from tokenmill.parallel import Group

# Cuts fall between the largest of these units that leave the shards nearly equal. Whole groups of quantised weights,
# and whole tiles of the kernels, then stay together.
_UNITS = (128, 64, 32, 16)
_MOST_EXCESS = 1.05


@dataclass(frozen=True)
class Axis:
    size: int
    held: tuple[range, ...]  # more than one where a module stacks several projections
    widths: tuple[int, ...] = ()  # how much each shard holds, where shards hold different parts

    @classmethod
    def of(cls, size: "int | Axis") -> "Axis":
        """A plain size is whole on every rank."""
        return cls(size, (range(size),)) if isinstance(size, int) else size

    @classmethod
    def of_heads(cls, num_heads: int, head_size: int, shards: Group) -> "Axis":
        """With fewer heads than shards, neighbours hold copies."""
        first, width = num_heads * shards.index // shards.size, max(num_heads // shards.size, 1) * head_size
        held = range(first * head_size, first * head_size + width)
        return cls(num_heads * head_size, (held,), (width,) * shards.size)

    @classmethod
    def shared_out(cls, size: int, shards: Group) -> "Axis":
        """Of any size."""

        def parts(unit: int) -> list[range]:
            bounds = [min(-(-size // unit) * shard // shards.size * unit, size) for shard in range(shards.size + 1)]
            return [range(*pair) for pair in pairwise(bounds)]

        usable = [each for unit in _UNITS if all(each := parts(unit))] or [parts(1)]
        chosen = next((each for each in usable if max(map(len, each)) * shards.size <= size * _MOST_EXCESS), usable[-1])
        return cls(size, (chosen[shards.index],), tuple(map(len, chosen)))

    @property
    def num_held(self) -> int:
        return sum(map(len, self.held))

    @property
    def is_whole(self) -> bool:
        return self.num_held == self.size

    @classmethod
    def joined(cls, *axes: "Axis") -> "Axis":
        """Of a module that stacks these."""
        *starts, size = accumulate((axis.size for axis in axes), initial=0)
        if all(axis.is_whole for axis in axes):
            return cls.of(size)
        pairs = zip(starts, axes, strict=True)
        return cls(size, tuple(range(at + run.start, at + run.stop) for at, axis in pairs for run in axis.held))

    def repeated(self, times: int) -> "Axis":
        return Axis.joined(*[self] * times)

    def emptied(self) -> "Axis":
        return Axis(self.size, (range(0),))
