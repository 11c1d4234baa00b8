"""The settings of each family's image processor that mm_processor_kwargs may change, and the sizes that they allow.

The others, such as the size of a patch, must stay as the tower was trained.
"""

from collections.abc import Mapping
from typing import Any, Literal

from tokenmill import checks
from tokenmill.config import kinds
from tokenmill.logs import logger

VisionFamily = Literal["smolvlm", "qwen3_5", "gemma4"]
NAME = "mm_processor_kwargs"
GEMMA_BUDGETS = (70, 140, 280, 560, 1120)
_QWEN_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
# The keys of transformers' processors for video and audio that do not say so in their names.
_FOR_CLIPS = frozenset(
    ("fps", "target_fps", "max_fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "sampling_rate")
)


def _size(*edges: str, most: int) -> kinds.Kind:
    def normalise(value: Any) -> dict[str, int]:
        if not (size := kinds.MAPPING.normalise(value)).keys() <= set(edges):
            raise ValueError
        return {edge: checks.integer("", length, 1, most) for edge, length in size.items()}

    return kinds.Kind(f"a dict with {' or '.join(edges)}, from 1 to {most}", normalise)


_CHANGEABLE: dict[VisionFamily, dict[str, kinds.Kind]] = {
    "smolvlm": {"do_image_splitting": kinds.SWITCH, "size": _size("longest_edge", most=4096)},
    "qwen3_5": dict.fromkeys(_QWEN_EDGES, kinds.POSITIVE) | {"size": _size(*_QWEN_EDGES.values(), most=2**31 - 1)},
    "gemma4": {
        "max_soft_tokens": kinds.Kind(
            f"one of {GEMMA_BUDGETS}", lambda value: GEMMA_BUDGETS[GEMMA_BUDGETS.index(value)]
        )
    },
}
_DEFAULTS: dict[VisionFamily, dict[str, Any]] = {  # transformers', of those that are read here
    "smolvlm": {"max_image_size": {"longest_edge": 364}},
    "qwen3_5": {
        **{"patch_size": 14, "temporal_patch_size": 2, "merge_size": 2},
        "size": {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280},
    },
    "gemma4": {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3},
}


def saved_settings(family: VisionFamily, saved: Mapping[str, Any]) -> dict[str, Any]:
    return _merged(_DEFAULTS[family], saved)


def for_images_only(changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """Of the engine's. Published launch lines set video up too, which matters to no request that is accepted."""
    changes = changes or {}
    idle = [name for name in changes if name in _FOR_CLIPS or "video" in name or "audio" in name]
    if idle:
        logger.info("In %s, these have no effect, since video and audio are refused: %s.", NAME, ", ".join(idle))
    return {name: value for name, value in changes.items() if name not in idle}


def changed_settings(family: VisionFamily, settings: dict[str, Any], changes: object) -> dict[str, Any]:
    if changes is None:
        return settings
    if not isinstance(changes, Mapping):
        raise checks.refusal(NAME, "a dict", changes)
    checked, changeable = {}, _CHANGEABLE[family]
    for name, value in changes.items():
        if name == "images_kwargs":
            settings = changed_settings(family, settings, value)
        elif name not in changeable:
            raise checks.unknown_name(name, f"among this model's {NAME} ({', '.join(changeable)})", changeable)
        elif value is not None:
            try:
                checked[name] = changeable[name].normalise(value)
            except (TypeError, ValueError):
                raise checks.refusal(f"{NAME}.{name}", changeable[name].description, value) from None
    return _merged(settings, checked)


def _merged(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sizes end up under one spelling."""
    merged = {**settings, **{name: value for name, value in changes.items() if value is not None}}
    if "size" in merged:
        size = {**settings.get("size", {}), **merged["size"]}
        for name, edge in _QWEN_EDGES.items():
            if pixels := merged.pop(name, size.pop(name, None)):
                size[edge] = pixels
        merged["size"] = size
    return merged


def most_tokens(family: VisionFamily, settings: Mapping[str, Any]) -> int | None:
    """In one image. None where the tower's own size fixes the number."""
    if family == "qwen3_5":
        return int(max(settings["size"].values()) // (settings["patch_size"] * settings["merge_size"]) ** 2) or 1
    return int(settings["max_soft_tokens"]) if family == "gemma4" else None
