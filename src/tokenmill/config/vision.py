"""Whether a model takes images, and what its processor and tower are made from. Nothing here imports transformers."""

import importlib.metadata
import importlib.util
import json
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.adapter_names import is_for_images, parse_name
from tokenmill.config.borrowed import OLDEST_TRANSFORMERS, with_changes
from tokenmill.config.entries import Entries
from tokenmill.config.files import ModelFiles
from tokenmill.config.image_settings import (
    GEMMA_BUDGETS,
    VisionFamily,
    changed_settings,
    for_images_only,
    most_tokens,
    saved_settings,
)
from tokenmill.config.json_file import read_json
from tokenmill.config.model import ModelConfig
from tokenmill.config.model_json import ConfigEntries
from tokenmill.config.options import EngineArgs
from tokenmill.config.sources import Sources
from tokenmill.config.tensor_shapes import tensor_shapes
from tokenmill.config.tower_sizes import check_tower_sizes
from tokenmill.logs import logger

DEFAULT_MAX_IMAGES = 999  # as in vLLM; the context is the nearer limit
UNAPPLIED_ADAPTER = (
    "the adapter changes the vision tower, and that part is not applied. Merge it with PEFT, or send text alone"
)
_FAMILIES: dict[str, VisionFamily] = {
    "idefics3": "smolvlm",
    "smolvlm": "smolvlm",
    "qwen3_5": "qwen3_5",
    "qwen3_5_moe": "qwen3_5",
    "gemma4": "gemma4",
}
_DEFAULT_PLACEHOLDERS = {"smolvlm": 128257, "qwen3_5": 248056, "gemma4": 258880}
_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
_TOKEN = kinds.integer(0)


@dataclass(frozen=True)
class VisionConfig:
    family: VisionFamily
    max_images: int  # in one prompt
    config_json: str  # the whole checkpoint's config.json, with the overrides
    settings: dict[str, Any]  # the image processor's, with the engine's mm_processor_kwargs
    placeholder: int  # the token that stands for a picture in a prompt, and then for each of its embeddings
    max_tokens: int  # that the tower makes at once
    brackets: tuple[int, int] | None = None  # the tokens that are put around an image's
    stand_in: int | None = None  # the token whose own embeddings an image's tokens get, beside the tower's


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
        _check_engine(args, model, sources.adapter)
        _check_extra()
        saved = saved_settings(family, _read_processor(sources))
        _check_sizes(family, saved, config.get("vision_config", kinds.MAPPING))
    except Blind as reason:
        logger.info("Only text is served, and images are refused: %s.", reason)
        raise
    check_tower_sizes(config, model)
    settings = changed_settings(family, saved, for_images_only(args.mm_processor_kwargs))
    values = json.dumps(with_changes(config.stored, config.changes, config), default=vars)
    max_tokens = most_tokens(family, settings) or _tile_tokens(config)
    placeholder = config.get("image_token_id", _TOKEN, _DEFAULT_PLACEHOLDERS[family])
    vision = VisionConfig(family, max_images, values, settings, placeholder, max_tokens)
    vision = _for_gemma4(vision, config, args) if family == "gemma4" else vision
    if (largest := max(placeholder, vision.stand_in or 0, *(vision.brackets or ()))) >= model.vocab_size:
        raise config.error(f"a token of images has the id {largest}, and vocab_size is {model.vocab_size}")
    return vision


def changes_tower(adapter: AdapterFiles) -> bool:
    names = [parse_name(name) for path in adapter.weight_paths for name in tensor_shapes(path)]
    return any(is_for_images(name.module) and (name.is_adapters_own or not adapter.is_whole_model) for name in names)


def _tile_tokens(config: Entries) -> int:
    tower = config.with_values(config.get("vision_config", kinds.MAPPING))
    return (tower.count("image_size", 224) // tower.count("patch_size", 32) // config.count("scale_factor", 2)) ** 2


def _for_gemma4(vision: VisionConfig, config: Entries, args: EngineArgs) -> VisionConfig:
    text = config.with_values(config.get("text_config", kinds.MAPPING, {}))
    largest = GEMMA_BUDGETS[-1]  # a request may choose any budget that a step holds
    return replace(
        vision,
        max_tokens=max(vision.max_tokens, min(largest, args.max_num_batched_tokens or largest)),
        brackets=(config.get("boi_token_id", _TOKEN, 255999), config.get("eoi_token_id", _TOKEN, 258882)),
        stand_in=text.get("pad_token_id", _TOKEN, 0),
    )


def _check_engine(args: EngineArgs, model: ModelConfig, adapter: AdapterFiles | None) -> None:
    obstacles = {
        "a pooling model": model.pooler is not None,
        "transformers' layers or a registered family": bool(model.borrowed or model.plugin),
        "skip_tokenizer_init": args.skip_tokenizer_init,
        "rotary scaling that depends on the length": bool(
            model.rotary and model.rotary.scaling in ("dynamic", "longrope")
        ),
    }
    if obstacle := next((name for name, is_there in obstacles.items() if is_there), None):
        raise Blind(f"they do not work with {obstacle}. Send text alone, or start the engine without that")
    if adapter is not None and changes_tower(adapter):
        raise Blind(UNAPPLIED_ADAPTER)


def _check_sizes(family: VisionFamily, settings: dict[str, Any], tower: dict[str, Any]) -> None:
    """A processor from another model would make the tower fail within a step."""
    if family == "smolvlm":
        sizes = {"image_size": settings["max_image_size"].get("longest_edge")}
    else:
        keys = {"spatial_merge_size": "merge_size"}
        names = ("patch_size", "temporal_patch_size", "spatial_merge_size", "pooling_kernel_size")
        sizes = {name: settings.get(keys.get(name, name)) for name in names}
    for name, size in sizes.items():
        if size is not None and tower.get(name, size) != size:
            raise Blind(f"the tower's {name} is {tower[name]}, and the processor's {size}. Use the model's own files")


def _check_extra() -> None:
    is_there = all(importlib.util.find_spec(name) for name in ("transformers", "PIL"))
    if not is_there or _version("transformers") < OLDEST_TRANSFORMERS:
        raise Blind("they need the vision extra. Run `pip install --upgrade 'tokenmill[vision]'`")


def _version(package: str) -> tuple[int, ...]:
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


def _read_processor(sources: Sources) -> dict[str, Any]:
    """transformers 5 saves the image processor's settings within the processor's, and older ones in a file apart."""
    for files in (sources.named, sources.base):
        if settings := _read(files, _PROCESSOR_FILE).get("image_processor") or _read(files, _IMAGE_PROCESSOR_FILE):
            return dict(settings)
    raise Blind(f"{sources.named.source!r} has no {_IMAGE_PROCESSOR_FILE}. Copy that file from the original model")


def _read(files: ModelFiles, name: str) -> dict[str, Any]:
    return read_json(*files.fetch([name])) if name in files.names else {}
