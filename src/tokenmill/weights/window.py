"""The part of a matrix, or of a stored tensor, that is to be read."""

from typing import NamedTuple

from torch import Tensor

Part = tuple[range, ...]  # a run of each of a tensor's first dimensions, at most two; the others are whole


class Window(NamedTuple):
    """Of a matrix as [outputs, inputs], whatever way it is stored. Both ranges have steps of 1."""

    rows: range
    columns: range

    @classmethod
    def whole(cls, outputs: int, inputs: int) -> "Window":
        return cls(range(outputs), range(inputs))

    @property
    def is_empty(self) -> bool:
        return not (self.rows and self.columns)

    def transposed(self) -> "Window":
        return Window(self.columns, self.rows)

    def with_whole_rows(self, inputs: int) -> "Window":
        """An empty window stays empty."""
        return self if self.is_empty else Window(self.rows, range(inputs))

    def within(self, outer: "Window") -> "Window":
        """The same place, counted from the corner of a window that holds it."""
        return Window(counted_from(self.rows, outer.rows.start), counted_from(self.columns, outer.columns.start))


EMPTY = Window(range(0), range(0))


class StackShape(NamedTuple):
    """Of a tensor that holds a matrix for each expert."""

    num_experts: int
    outputs: int
    inputs: int


def part_of(tensor: Tensor, part: Part) -> Tensor:
    """A view."""
    for dimension, run in enumerate(part):
        tensor = tensor.narrow(dimension, run.start, len(run))
    return tensor


def leading(rows: range | None) -> Part:
    return () if rows is None else (rows,)


def counted_from(run: range, origin: int) -> range:
    return range(run.start - origin, run.stop - origin) if run else range(0)


def covering(run: range, unit: int) -> range:
    """The numbers of the units that hold any of the run, where each holds `unit` elements."""
    return range(run.start // unit, -(-run.stop // unit)) if run else range(0)


def widened(run: range, unit: int, end: int) -> range:
    """To whole units, of which the last is cut short at `end`."""
    units = covering(run, unit)
    return range(units.start * unit, min(units.stop * unit, end))
