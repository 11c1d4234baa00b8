"""Families from outside the package, by the names in config.json's "architectures"."""

import importlib
import json
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from tokenmill.checks import one_line
from tokenmill.config.entries import Entries
from tokenmill.config.families import FAMILIES
from tokenmill.config.model import ModelConfig
from tokenmill.errors import ModelError, ValidationError

ENTRY_POINTS = "tokenmill.models"
_CONTRACT = "a family is a module or class with read(config) and build(config, weights), as docs/adding-a-model.md says"

# A *reference* is "module" or "module:name". It is all that the engine's other processes learn of a family.
_references: dict[str, str] = {}  # by architecture
_objects: dict[str, Any] = {}  # by reference: the families that were registered as objects


class ModelRegistry:
    """What is registered here comes before entry points, and those before the families that are built in."""

    @staticmethod
    def register_model(model_arch: str, model_cls: object) -> None:
        """`model_cls` is a family, or "module:name" for one, which is imported only when a model needs it."""
        if not isinstance(model_arch, str) or not model_arch:
            raise ValidationError(
                f"model_arch must be a name in config.json's architectures, not {model_arch!r}.", parameter="model_arch"
            )
        if isinstance(model_cls, str):
            if not all(part.isidentifier() for part in model_cls.replace(":", ".", 1).split(".")):
                raise ValidationError(
                    f"model_cls={model_cls!r} names no family; write 'module:name' or 'module'.", parameter="model_cls"
                )
            _references[model_arch] = model_cls
            return
        reference = _reference_to(model_cls)
        _objects[reference] = _checked(model_cls, reference)
        _references[model_arch] = reference

    @staticmethod
    def get_supported_archs() -> set[str]:
        """Those that generate text without transformers."""
        return {family.architecture for family in FAMILIES.values()} | _installed().keys() | _references.keys()


def find_plugin(architectures: Iterable[object]) -> str | None:
    references = _installed() | _references
    return next((references[name] for name in map(str, architectures) if name in references), None)


def read_with_plugin(reference: str, config: Entries) -> ModelConfig:
    model = load_plugin(reference).read(config)
    if not isinstance(model, ModelConfig) or len(model.windows) != model.num_layers:
        raise ModelError(f"The read() of {reference!r} must return a ModelConfig with a window or None for each layer.")
    with suppress(TypeError, ValueError):  # every process is to see the same
        if type(model) is ModelConfig:
            return replace(model, plugin=reference, extras=json.loads(json.dumps(model.extras)))
    raise ModelError(f"The read() of {reference!r} must keep its own settings in ModelConfig.extras, as JSON values.")


def load_plugin(reference: str) -> Any:
    if reference in _objects:
        return _objects[reference]
    module, _, name = reference.partition(":")
    if module == "__main__" or "<" in name:
        raise ModelError(
            f"The family {reference!r} exists only in the process that registered it, and this engine has others; "
            "define it at the top of a module that they can import."
        )
    try:
        family = reduce(getattr, name.split(".") if name else [], importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"The family {reference!r} cannot be imported ({one_line(error)}); install it or check PYTHONPATH. "
            f"Models written for vLLM do not run here: {_CONTRACT}."
        ) from error
    return _checked(family, reference)


def _reference_to(family: object) -> str:
    if isinstance(family, ModuleType):
        return family.__name__
    if not isinstance(family, type):
        return f"{type(family).__module__}:<{type(family).__name__} at {id(family):#x}>"
    return f"{family.__module__}:{family.__qualname__}"


def _checked(family: Any, reference: str) -> Any:
    if any(base.__module__ == "torch.nn.modules.module" for base in getattr(family, "__mro__", ())):
        raise ModelError(
            f"{reference!r} is a torch module, as vLLM's models are, and those do not run here; {_CONTRACT}. "
            "A model that transformers can load may need no family: try model_impl='transformers'."
        )
    if not all(callable(getattr(family, name, None)) for name in ("read", "build")):
        raise ModelError(f"{reference!r} is not a family; {_CONTRACT}.")
    return family


def _installed() -> dict[str, str]:
    """Parsing every package's entry points would slow each start, so a search for the group's name comes first."""
    for folder in sys.path:
        for path in Path(folder).glob("*-info/entry_points.txt"):
            with suppress(OSError):
                if ENTRY_POINTS.encode() in path.read_bytes():
                    from importlib.metadata import entry_points

                    return {each.name: each.value.replace(" ", "") for each in entry_points(group=ENTRY_POINTS)}
    return {}
