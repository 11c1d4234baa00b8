"""A whole checkpoint in the place of a model's weights. The front has compared the two configurations."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.config.adapter_names import is_for_images
from tokenmill.config.engine import EngineConfig
from tokenmill.config.stamp import Stamp, stamp
from tokenmill.core.upkeep.replacing import Replacer
from tokenmill.errors import ModelError
from tokenmill.kernels.quantised import Quantised
from tokenmill.upkeep import MAX_SAMPLE, Header, LoadFolder
from tokenmill.weights.adapter import read_adapter
from tokenmill.weights.checkpoint import Checkpoint, map_checkpoint, open_checkpoint
from tokenmill.weights.given import cut, key_of
from tokenmill.weights.ledger import Ledger, Read, Recipe
from tokenmill.weights.merging import MergedCheckpoint
from tokenmill.weights.unwrapping import unwrapped


def only_drafts(recipe: Recipe) -> bool:
    """Whether it is part of a multi-token head, which no trainer has. An old one costs speed, and changes no token."""
    return bool(recipe.reads) and key_of(recipe.reads[0].name).startswith("mtp.")


class FolderLoader:
    def __init__(self, config: EngineConfig, ledger: Ledger, device: torch.device, *, has_own_adapter: bool) -> None:
        self._config, self._ledger, self._device = config, ledger, device
        self._has_own_adapter = has_own_adapter
        self._stamp = _stamp(config)

    def is_original(self, order: LoadFolder) -> bool:
        """Whether these are the very files that the engine started from."""
        return self._config.args.load_format != "dummy" and _stamp(self._config_of(order)) == self._stamp

    def load(self, order: LoadFolder, replacer: Replacer) -> None:
        config = self._config_of(order)
        if not self.is_original(order) and (reason := self._why_only_the_original()):
            raise ModelError(
                f"The weights of {config.files.source!r} cannot replace those of a model {reason}; "
                "start an engine from them."
            )
        replacer.begin()
        opened = self._as_stored if config.model.quantisation or config.adapter else self._as_tensors
        with opened(config, replacer) as sources:
            if order.only_checks:
                return
            for recipe, source in sources.items():
                replacer.remake(recipe, source)
        replacer.commit()

    def _config_of(self, order: LoadFolder) -> EngineConfig:
        args = copy.copy(self._config.args)
        args.load_format = "auto" if args.load_format == "dummy" else args.load_format
        return replace(self._config, args=args, files=order.files, adapter=order.adapter)

    def _why_only_the_original(self) -> str:
        pooler = self._config.model.pooler
        if self._has_own_adapter:
            return "whose adapter runs unmerged on a quantised base"
        if any(read.has_order for recipe in self._ledger.recipes for read in recipe.reads):
            return "that is quantised in activation order"
        if pooler is not None and any(dense.file for dense in pooler.dense):
            return "with sentence-transformers' Dense modules"
        return ""

    @contextmanager
    def _as_tensors(self, config: EngineConfig, replacer: Replacer) -> Iterator[dict[Recipe, Checkpoint]]:
        """Plain floats may be spelt otherwise than those that the model started from."""
        inventory = replacer.inventory
        pieces: dict[str, Tensor] = {}
        for name, tensor in (self._ledger.convert or map_checkpoint)(config).items():
            if inventory.is_unused(name) and inventory.key_of(name) not in inventory.reads:
                continue
            if tensor.is_meta or not tensor.is_floating_point() or tensor.element_size() == 1:
                raise ModelError(f"The tensor {name!r} of {config.files.source!r} holds no floats; save it again.")
            if inventory.check(_header(name, tensor)):
                for key, piece in cut(inventory.key_of(name), tensor).items():
                    if pieces.setdefault(key, piece) is not piece and not torch.equal(pieces[key], piece):
                        raise ModelError(
                            f"The tensor {name!r} of {config.files.source!r} differs from the one that the model "
                            "ties it to; start an engine from these weights."
                        )
        recipes = self._recipes(lambda read: inventory.key_of(read.name) in pieces)
        if lacking := {key: None for recipe in recipes for key in inventory.needs[recipe] if key not in pieces}:
            raise ModelError(
                f"The weights of {config.files.source!r} lack {inventory.name_some(lacking)}; "
                "check that every shard is there."
            )
        yield dict.fromkeys(recipes, replacer.given(pieces))

    @contextmanager
    def _as_stored(self, config: EngineConfig, replacer: Replacer) -> Iterator[dict[Recipe, Checkpoint]]:
        """Codes and adapters go through the readers that a start uses."""
        source = config.files.source
        with open_checkpoint(config, self._device, quiet=True) as stored:
            merged = None
            if config.adapter is not None:
                merged = MergedCheckpoint(stored, read_adapter(config.adapter).without_idle(config.model.cache_owners))
            plain = merged or unwrapped(stored, source)
            recipes = self._recipes(lambda read: plain.has_matrix(read.name.removesuffix(".weight")))
            sources = {each: stored if each.reads and is_for_images(each.reads[0].name) else plain for each in recipes}
            for recipe, checkpoint in sources.items():
                for read in recipe.reads:
                    if isinstance(read.probe(checkpoint), Quantised) != read.is_quantised:
                        raise ModelError(
                            f"The tensor {read.name!r} of {source!r} is not quantised as the model's is; "
                            "start an engine from these weights."
                        )
            for read, _ in self._ledger.fixed:
                replacer.inventory.check(_header(read.name, plain.read(read.name, read.shape)))
            if left_over := [name for name in plain.unread() if not replacer.inventory.is_unused(name)]:
                raise ModelError(
                    f"The model has no place for the tensor {left_over[0]!r} of {source!r}; "
                    "start an engine from these weights."
                )
            if merged is not None and merged.unmerged is not None and not self._has_own_adapter:
                raise ModelError(
                    f"The adapter {merged.unmerged.source!r} cannot be merged into its quantised base; "
                    "pass it with the requests, under enable_lora."
                )
            if merged is not None:
                merged.check_used()
            yield sources

    def _recipes(self, has: Callable[[Read], bool]) -> list[Recipe]:
        """Without those of a multi-token head that the folder lacks, as it does if transformers saved it."""
        recipes = self._ledger.recipes
        has_head = any(has(recipe.reads[0]) for recipe in recipes if only_drafts(recipe))
        return [recipe for recipe in recipes if has_head or not only_drafts(recipe)]


def _header(name: str, tensor: Tensor) -> Header:
    return Header(name, tuple(tensor.shape), tensor.flatten().tolist() if tensor.numel() <= MAX_SAMPLE else [])


def _stamp(config: EngineConfig) -> Stamp:
    folder = config.files.folder
    weights = sorted(path for pattern in ("*.safetensors", "*.bin") for path in folder.glob(pattern))
    return stamp([*weights, *(config.adapter.paths if config.adapter else ())])
