"""Whether a model takes images, and what its processor and tower are made from. Nothing here imports transformers."""

import importlib.metadata
import importlib.util
import json
from dataclasses import dataclass
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.borrowed import OLDEST_TRANSFORMERS, with_changes
from tokenmill.config.files import ModelFiles
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import ConfigEntries
from tokenmill.config.options import EngineArgs
from tokenmill.config.sources import Sources
from tokenmill.logs import logger

DEFAULT_MAX_IMAGES = 999  # as in vLLM; the context is the nearer limit
_FAMILIES = {  # the module of tokenmill.vision for each model_type
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "gemma4": "gemma4",
}
_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"


@dataclass(frozen=True)
class VisionConfig:
    family: str
    max_images: int  # in one prompt
    config_json: str  # the whole checkpoint's config.json, with the overrides
    processor: dict[str, Any]  # the entries of processor_config.json
    image_processor: dict[str, Any]  # the image processor's saved settings


class Blind(Exception):
    """Its message says why the engine takes no images, and what to do about it."""


def read_vision(args: EngineArgs, config: ConfigEntries, model: ModelConfig, sources: Sources) -> VisionConfig:
    """Raises Blind."""
    family = _FAMILIES.get(str(config.values.get("model_type")))
    if family is None or not config.values.get("vision_config"):
        raise Blind("this model takes only text. Send text alone, or use SmolVLM, Qwen3.5 or Gemma 4")
    max_images = (args.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
    if args.language_model_only or not max_images:
        cause = "language_model_only is set" if args.language_model_only else "limit_mm_per_prompt allows none"
        raise Blind(f"{cause}. Send text alone, or start the engine without that argument")
    try:
        _check_engine(args, model)
        _check_extra()
        processor, image_processor = _read_processor(sources)
    except Blind as reason:
        logger.info("Only text is served, and images are refused: %s.", reason)
        raise
    values = with_changes(config.stored, config.changes, config)
    return VisionConfig(family, max_images, json.dumps(values, default=vars), processor, image_processor)


def _check_engine(args: EngineArgs, model: ModelConfig) -> None:
    obstacles = {
        "a pooling model": model.pooler is not None,
        "transformers' layers or a registered family": bool(model.borrowed or model.plugin),
        "skip_tokenizer_init": args.skip_tokenizer_init,
    }
    if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
        raise Blind(f"they do not work with {obstacle}. Send text alone, or start the engine without that")


def _check_extra() -> None:
    is_there = all(importlib.util.find_spec(name) for name in ("transformers", "PIL"))
    if not is_there or _version("transformers") < OLDEST_TRANSFORMERS:
        raise Blind("they need the vision extra. Run `pip install --upgrade 'tokenmill[vision]'`")


def _version(package: str) -> tuple[int, ...]:
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


def _read_processor(sources: Sources) -> tuple[dict[str, Any], dict[str, Any]]:
    """transformers 5 saves the image processor's settings within the processor's, and older ones in a file apart."""
    for files in (sources.named, sources.base):
        processor = _read(files, _PROCESSOR_FILE)
        if settings := processor.pop("image_processor", None) or _read(files, _IMAGE_PROCESSOR_FILE):
            return processor, kinds.MAPPING.normalise(settings)
    raise Blind(f"{sources.named.source!r} has no {_IMAGE_PROCESSOR_FILE}. Copy that file from the original model")


def _read(files: ModelFiles, name: str) -> dict[str, Any]:
    return read_json(*files.fetch([name])) if name in files.names else {}
