"""The adapters that a server loads at its start."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.config import kinds


@dataclass(frozen=True)
class LoraModule:
    name: str  # what clients give as the model
    path: str  # a folder or Hub repository
    base_model_name: str | None = None  # its parent in /v1/models


def _module(value: Any) -> LoraModule:
    if isinstance(value, LoraModule):
        return value
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        name, _, path = value.partition("=")
        value = {"name": name, "path": path}
    entries = kinds.MAPPING.normalise(json.loads(value) if isinstance(value, str) else value)
    return LoraModule(**{key: kinds.TEXT.normalise(text) for key, text in entries.items() if text is not None})


def _modules(value: Any) -> list[LoraModule]:
    modules = [_module(each) for each in ([value] if isinstance(value, str | Mapping | LoraModule) else value)]
    if len({module.name for module in modules}) < len(modules):
        raise ValueError
    return modules


LORA_MODULES = kinds.Kind(
    "adapters with different names, each as name=path or as JSON with name, path and optionally base_model_name",
    _modules,
    form="list",
)
