"""Which tensors a model takes, and which recipes each of them goes into."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from tokenmill.config.adapter_names import in_text_model
from tokenmill.errors import ModelError
from tokenmill.upkeep import Header
from tokenmill.weights.given import Shape, key_of, pieces_of
from tokenmill.weights.ledger import Ledger, Read, Recipe


class Inventory:
    """Made when it is first needed, so a start pays nothing for it."""

    def __init__(self, ledger: Ledger) -> None:
        self._unused = ledger.unused
        self._tied = {key_of(name): key_of(names[0]) for names in ledger.ties for name in names}
        self._keys: dict[str, str] = {}
        self._fixed = {self.key_of(read.name): (read, values) for read, values in ledger.fixed}
        self._shapes: dict[str, Shape] = {}
        self.reads: dict[str, Read] = {}  # these by the keys of pieces
        self.users: defaultdict[str, list[Recipe]] = defaultdict(list)
        self.needs: dict[Recipe, dict[str, Shape]] = {recipe: {} for recipe in ledger.recipes}
        for recipe, needs in self.needs.items():
            for read in recipe.reads:
                needs |= (pieces := pieces_of(self.key_of(read.name), read.shape))
                self.reads |= dict.fromkeys(pieces, read)
            self._shapes |= needs
            for key in needs:
                self.users[key].append(recipe)

    def key_of(self, name: str) -> str:
        """Tied tensors have one."""
        if name not in self._keys:
            key = key_of(name)
            self._keys[name] = self._tied.get(key, key)
        return self._keys[name]

    def check(self, header: Header) -> Iterable[str]:
        """Returns the keys of the tensor's pieces: none, if it plays no part in the model."""
        name, key = header.name, self.key_of(header.name)
        pieces = pieces_of(key, header.shape)
        if key in self._fixed:
            self._check_unchanged(header, key)
        if not (known := [self.reads[each] for each in pieces if each in self.reads]):
            if key in self._fixed or self.is_unused(name):
                return ()
            raise ModelError(
                f"The model has no place for a tensor {name!r} of the shape {list(header.shape)}; use the names that "
                "transformers gives this model's parameters, with any adapter merged."
            )
        if known[0].is_quantised:
            raise ModelError(
                f"The tensor {name!r} was loaded from a quantised checkpoint, so floats cannot replace it; pass a "
                "folder in the same format, or start from 16-bit weights and set quantization."
            )
        with_more_experts = pieces_of(key, (header.shape[0] + 1, *header.shape[1:])) if key not in pieces else {}
        has_too_few = any(each in self._shapes for each in with_more_experts if each not in pieces)
        if has_too_few or any(self._shapes.get(each) != shape for each, shape in pieces.items()):
            raise ModelError(
                f"The tensor {name!r} has the shape {list(header.shape)}, but the model's {known[0].name!r} has "
                f"{list(known[0].shape)}; pass the whole tensors of a model with the same config.json."
            )
        return pieces

    def check_tie(self, header: Header, earlier: dict[str, Header]) -> None:
        """`earlier` gathers one replacement's tensors."""
        other = earlier.setdefault(self.key_of(header.name), header)
        if other.name != header.name and not _are_close(header.sample, other.sample):
            raise ModelError(
                f"The tensors {other.name!r} and {header.name!r} differ, but the model holds them as one; "
                "pass only one of them, or start an engine from these weights."
            )

    def is_unused(self, name: str) -> bool:
        return any(is_unused(each) for is_unused in self._unused for each in (name, in_text_model(name)))

    def name_some(self, keys: Mapping[str, object]) -> str:
        """For a message."""
        return repr(self.reads[next(iter(keys))].name) + (f" and {len(keys) - 1} more" if len(keys) > 1 else "")

    def _check_unchanged(self, header: Header, key: str) -> None:
        values = self._fixed[key][1]
        if values is None or not _are_close(header.sample, values.flatten().tolist()):
            raise ModelError(
                f"The tensor {header.name!r} is built into the model's steps, and cannot be replaced; "
                "leave it out, or start an engine from these weights."
            )


def _are_close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and all(map(math.isclose, first, second))
