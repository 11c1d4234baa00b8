"""The adapter slots of a whole model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import AdapterSlots, Factors, Matrix


@dataclass(frozen=True)
class Site:
    """A matrix that adapters may change."""

    matrix: Matrix
    modules: tuple[str, ...]  # by their names in the checkpoint, in the order of `slots.parts`
    slots: AdapterSlots
    is_table: bool
    is_transposed: bool  # the checkpoint stores it as [inputs, outputs]


class AdapterBank:
    """The loader asks it for each layer's slots. Slot s of every layer then holds the same adapter."""

    def __init__(self, kernels: Kernels, num_slots: int, max_rank: int, covers: Callable[[str], bool]) -> None:
        self.kernels = kernels
        self.num_slots = num_slots
        self.max_rank = max_rank
        self.sites: list[Site] = []
        self._covers = covers

    def allocate(
        self, matrix: Matrix, outputs: Mapping[str, int], *, table: bool = False, transposed: bool = False
    ) -> AdapterSlots | None:
        """Slots for a matrix that stacks these modules, unless the bank covers none of them."""
        if not any(map(self._covers, outputs)):
            return None
        parts = list(outputs.values())
        slots = self.kernels.allocate_adapters(matrix, parts, self.num_slots, self.max_rank, table=table)
        self.sites.append(Site(matrix, tuple(outputs), slots, table, transposed))
        return slots

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each module's outputs and inputs. A table's inputs are its rows."""
        return {
            module: (outputs, site.matrix.outputs if site.is_table else site.matrix.inputs)
            for site in self.sites
            for module, outputs in zip(site.modules, site.slots.parts, strict=True)
        }

    def fill(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Queues the copies behind the steps in flight, which still see what the slot held before."""
        with self.kernels.active():
            for site in self.sites:
                self.kernels.fill_slot(site.slots, slot, [factors.get(module) for module in site.modules])
