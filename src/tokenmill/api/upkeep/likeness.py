"""Whether another checkpoint is the same model, but for the values of its weights."""

import copy
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from tokenmill.checks import one_line
from tokenmill.config.engine import EngineConfig, resolve
from tokenmill.errors import ModelError

# What saving a model may change, and the layers do not depend on.
_INCIDENTAL = frozenset(
    ("checkpoint_dtype", "dtype", "torch_dtype", "transformers_version", "_name_or_path", "use_cache", "remote_code")
) | {f"{token}_token_id" for token in ("bos", "eos", "pad")}


def alike_model(source: str, config: EngineConfig) -> EngineConfig:
    """The folder or repository, under the engine's own arguments. May download its small files."""
    args = copy.copy(config.args)
    if source == args.model and config.files.snapshot is not None:  # the Hub may have a newer revision by now
        return config
    args.model, args.revision, args.speculative_config = source, None, None
    if config.tokenizer_folder is not None:  # it stays, so the folder needs none
        args.tokenizer, args.tokenizer_revision = str(config.tokenizer_folder), None
    other = resolve(args)
    for name, ours, theirs in _differences(_settings(config), _settings(other)):
        raise ModelError(
            f"{source!r} is another kind of model: its {name} is {one_line(theirs)[:80]}, and the engine's is "
            f"{one_line(ours)[:80]}; start an engine from it."
        )
    return other


def _settings(config: EngineConfig) -> dict[str, Any]:
    model = config.model
    settings = asdict(model) | {"borrowed": model.borrowed and json.loads(model.borrowed.config_json)}
    return settings | ({"vision": json.loads(config.vision.config_json).get("vision_config")} if config.vision else {})


def _differences(ours: dict[str, Any], theirs: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Among the entries that both have, since transformers fills in defaults as it saves."""
    for name in [name for name in ours if name in theirs and name not in _INCIDENTAL]:
        if isinstance(ours[name], dict) and isinstance(theirs[name], dict):
            yield from _differences(ours[name], theirs[name])
        elif ours[name] != theirs[name]:
            yield name, ours[name], theirs[name]
