"""Makes a model's tensors again from other weights, one at a time, and copies each into the memory that it had.

So every address stays, and with it every recording.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tokenmill.core.upkeep.inventory import Inventory
from tokenmill.errors import ModelError
from tokenmill.kernels.operands import Matrix
from tokenmill.upkeep import CheckTensors, Header
from tokenmill.weights.checkpoint import Checkpoint
from tokenmill.weights.given import GivenCheckpoint, cut
from tokenmill.weights.ledger import Ledger, Recipe, leaves, tensors_of

# Of the matrices that wait for more of their modules, so many keep what they have on the device.
_MOST_WAITING_ON_DEVICE = 4


class Replacer:
    """A fused matrix is made once all of its modules have come, or else by `settle`."""

    def __init__(self, ledger: Ledger, device: torch.device) -> None:
        self.inventory = Inventory(ledger)
        self._device = device
        self._waiting: dict[Recipe, dict[str, Tensor]] = {}
        self._missing: dict[str, None] = {}  # the keys whose values cannot be trusted
        self._uncommitted: set[str] = set()  # those of them that the replacement in progress has supplied
        self._headers: dict[str, Header] = {}  # of that replacement

    def obstacle(self) -> str:
        if self._missing:
            return (
                f"The model lacks {self.inventory.name_some(self._missing)}, after sleep(level=2) or a replacement "
                "that broke off; pass the tensors, or the model's folder, to load_weights, or call "
                "collective_rpc with the method reload_weights."
            )
        for recipe, pieces in self._waiting.items():
            if not (_can_keep_parts(recipe) or self._is_complete(recipe, pieces)):
                lacking = {key: None for key in self.inventory.needs[recipe] if key not in pieces}
                return (
                    f"The tensor {self.inventory.name_some(pieces)} was replaced, and is quantised or summed together "
                    f"with {self.inventory.name_some(lacking)}; pass that to load_weights too."
                )
        return ""

    def begin(self) -> None:
        self._uncommitted, self._headers = set(), {}

    def check(self, order: CheckTensors) -> None:
        if order.begins:
            self.begin()
        for header in order.headers:
            self.inventory.check(header)
            self.inventory.check_tie(header, self._headers)

    def put(self, name: str, tensor: Tensor) -> None:
        """A matrix that cannot keep its old parts is made only when the caller moves on to another.

        Otherwise a module left over from a partial update would complete it early, and its newer self then wait alone.
        """
        inventory = self.inventory
        recipes: dict[Recipe, dict[str, Tensor]] = {}
        pieces = {key: each for key, each in cut(inventory.key_of(name), tensor).items() if key in inventory.reads}
        self._supply(pieces)
        for key, piece in pieces.items():
            for recipe in inventory.users[key]:
                recipes.setdefault(recipe, {})[key] = piece
        self._remake_complete([recipe for recipe in self._waiting if recipe not in recipes])
        for recipe, new in recipes.items():
            if not tensors_of(recipe.made):  # it is another stage's
                continue
            usable = self._waiting.get(recipe, {}) | new if _can_keep_parts(recipe) else new
            if self._is_complete(recipe, usable):
                self.remake(recipe, self.given(usable))
            else:
                device = self._device if len(self._waiting) < _MOST_WAITING_ON_DEVICE else torch.device("cpu")
                self._waiting.setdefault(recipe, {}).update({key: new[key].to(device, copy=True) for key in new})

    def remake(self, recipe: Recipe, source: Checkpoint) -> None:
        """From a source that has all that it reads."""
        self._supply(self.inventory.needs[recipe])
        self._overwrite(recipe, source)

    def commit(self) -> None:
        for key in self._uncommitted:
            self._missing.pop(key, None)
        self.begin()

    def settle(self) -> None:
        """Packing only moves numbers, so the NaNs of a module that did not come mark where the old ones stay."""
        self._remake_complete(list(self._waiting))
        for recipe, pieces in list(self._waiting.items()):
            for piece in pieces.values():
                piece.nan_to_num_(torch.inf, torch.inf, -torch.inf)  # the caller's own must not pass for those
            for old, new in _pairs(recipe, self.given(pieces)):
                new = new.to(old.device)
                torch.where(new.isnan(), old, new, out=old)
            del self._waiting[recipe]

    def lose(self, recipe: Recipe) -> None:
        self._missing |= dict.fromkeys(self.inventory.needs[recipe])
        self._waiting.pop(recipe, None)
        self._uncommitted.clear()

    def given(self, pieces: Mapping[str, Tensor]) -> Checkpoint:
        return GivenCheckpoint(pieces, self.inventory.key_of, self._device)

    def _is_complete(self, recipe: Recipe, pieces: Mapping[str, Tensor]) -> bool:
        return len(pieces) == len(self.inventory.needs[recipe])

    def _remake_complete(self, recipes: list[Recipe]) -> None:
        """Each waits until it is written, so one that is cut short is written again."""
        for recipe in recipes:
            if self._is_complete(recipe, pieces := self._waiting[recipe]):
                self._overwrite(recipe, self.given(pieces))

    def _overwrite(self, recipe: Recipe, source: Checkpoint) -> None:
        for old, new in _pairs(recipe, source):
            old.copy_(new)
        self._waiting.pop(recipe, None)

    def _supply(self, keys: Iterable[str]) -> None:
        self._missing |= dict.fromkeys(keys)
        self._uncommitted.update(keys)


def _can_keep_parts(recipe: Recipe) -> bool:
    return not recipe.mixes and not any(isinstance(each, Matrix) and each.encoding for each in recipe.parts)


def _pairs(recipe: Recipe, source: Checkpoint) -> Iterable[tuple[Tensor, Tensor]]:
    """Each tensor that the model keeps, with its new values."""
    made = recipe.remake(source)
    old, new = tensors_of(recipe.made), tensors_of(made)
    is_untied = len(set(map(id, new))) > len(set(map(id, old)))
    if is_untied or list(map(_form, leaves(made))) != list(map(_form, leaves(recipe.made))):
        raise ModelError(
            f"The new {recipe.reads[0].name!r} is not quantised or tied as the model's is; "
            "start an engine from these weights."
        )
    return zip(old, new, strict=True)


def _form(leaf: object) -> object:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf
