"""Notes how each tensor that a model keeps was made from its checkpoint, so that it can be made again from another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from tokenmill.config.engine import EngineConfig
from tokenmill.kernels.quantised import Quantised
from tokenmill.upkeep import MAX_SAMPLE
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.window import EMPTY, StackShape, Window

_Made = TypeVar("_Made")
Converter = Callable[[EngineConfig], dict[str, Tensor]]


class Read(NamedTuple):
    """Of one of the checkpoint's tensors, or of the several that hold a quantised matrix."""

    name: str  # and shape, as it is stored unquantised
    shape: tuple[int, ...]
    probe: Callable[[Checkpoint], Tensor | Quantised]  # makes the same checks of another, and reads no values
    is_quantised: bool = False
    has_order: bool = False


@dataclass(frozen=True, eq=False)
class Recipe:
    checkpoint: "NotedCheckpoint"
    make: Callable[[], object]  # it reads through `checkpoint`
    made: object  # what the model keeps: tensors, within any tuples and dataclasses
    reads: list[Read]
    mixes: bool  # some of its numbers come from more than one tensor

    @property
    def parts(self) -> tuple[object, ...]:
        """Each is a matrix, a tensor or None."""
        return self.made if isinstance(self.made, tuple) else (self.made,)

    def remake(self, source: Checkpoint) -> object:
        try:
            self.checkpoint.source = source
            return self.make()
        finally:
            del self.checkpoint.source


@dataclass
class Ledger:
    recipes: list[Recipe] = field(default_factory=list)
    # What was read outside any recipe, and so cannot change. Small tensors come with their values.
    fixed: list[tuple[Read, Tensor | None]] = field(default_factory=list)
    ties: list[Sequence[str]] = field(default_factory=list)  # the names of one tensor
    unused: list[Callable[[str], bool]] = field(default_factory=list)  # whether a name plays no part in the model
    # For files whose tensors transformers renames or merges: gives those of another checkpoint.
    convert: Converter | None = None


class NotedCheckpoint(Checkpoint):
    """Closing it parts it from the ledger and its source, so that the recipes keep neither alive."""

    def __init__(self, source: Checkpoint, ledger: Ledger) -> None:
        self.device, self.num_parameters = source.device, source.num_parameters
        self._ledger: Ledger | None = ledger
        self._reads: list[Read] | None = None  # of the recipe in progress
        self._matrices: dict[str, bool] = {}  # a recipe must take the same branches when it runs again
        self.source, self.names = source, source.names

    def read_converted(self, source: Checkpoint, convert: Converter) -> None:
        assert self._ledger is not None
        self.source, self.names, self.device, self._matrices = source, source.names, source.device, {}
        self._ledger.convert = convert

    def derive(self, make: Callable[[], _Made], *, mixes: bool = False) -> _Made:
        """Returns what `make` does, which the model must use as it is, or through views.

        `make` is kept, so it reads all that it needs itself, and has no other effect.
        """
        if self._ledger is None or self._reads is not None:
            return make()
        reads = self._reads = []
        try:
            made = make()
        finally:
            self._reads = None
        self._ledger.recipes.append(Recipe(self, make, made, reads, mixes))
        return made

    def note_tie(self, *names: str) -> None:
        if self._ledger is not None:
            self._ledger.ties.append(names)

    def note_unused(self, is_unused: Callable[[str], bool]) -> None:
        if self._ledger is not None:
            self._ledger.unused.append(is_unused)

    def read(self, name: str, shape: Sequence[int], rows: range | None = None) -> Tensor:
        tensor = self.source.read(name, shape, rows)
        read = Read(name, tuple(shape), lambda other: other.read(name, shape, range(0) if shape else None))
        self._note(read, tensor if rows is None and tensor.numel() <= MAX_SAMPLE else None)
        return tensor

    def read_matrix(
        self, module: str, outputs: int, inputs: int, *, transposed: bool = False, window: Window | None = None
    ) -> Tensor | Quantised:
        def probe(other: Checkpoint, window: Window | None = EMPTY) -> Tensor | Quantised:
            return other.read_matrix(module, outputs, inputs, transposed=transposed, window=window)

        shape = (inputs, outputs) if transposed else (outputs, inputs)
        return self._noted(Read(f"{module}.weight", shape, probe), probe(self.source, window))

    def read_stack(
        self, name: str, shape: StackShape, experts: range, *, transposed: bool = False
    ) -> Tensor | Quantised:
        def probe(other: Checkpoint, experts: range = range(0)) -> Tensor | Quantised:
            return other.read_stack(name, shape, experts, transposed=transposed)

        stored = (shape.num_experts, shape.inputs, shape.outputs) if transposed else tuple(shape)
        return self._noted(Read(name, stored, probe), probe(self.source, experts))

    def has_matrix(self, module: str) -> bool:
        if module not in self._matrices:
            self._matrices[module] = self.source.has_matrix(module)
        return self._matrices[module]

    def unread(self) -> list[str]:
        return self.source.unread()

    def close(self, *, complete: bool = False) -> None:
        """Whoever opened the source closes it."""
        self._ledger = None
        del self.source

    def __enter__(self) -> "NotedCheckpoint":
        return self

    def _noted(self, read: Read, weight: Tensor | Quantised) -> Tensor | Quantised:
        if isinstance(weight, Quantised):
            read = read._replace(is_quantised=True, has_order=weight.order is not None)
        self._note(read, None)
        return weight

    def _note(self, read: Read, values: Tensor | None) -> None:
        if self._reads is not None:
            self._reads.append(read)
        elif self._ledger is not None:
            self._ledger.fixed.append((read, None if values is None else values.clone()))


def leaves(made: Any) -> Iterator[Any]:
    """Its tensors, and all else that it holds, in a fixed order."""
    if is_dataclass(made):
        made = tuple(getattr(made, each.name) for each in fields(made))
    if isinstance(made, tuple | list):
        for each in made:
            yield from leaves(each)
    else:
        yield made


def tensors_of(made: object) -> list[Tensor]:
    return [each for each in leaves(made) if isinstance(each, Tensor) and each.numel()]
