"""The rotary entries of config.json, as transformers 4 and 5 write them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.model import RotaryConfig

WINDOW_THETA, WINDOW_SCALING = "rope_local_base_freq", "rope_local_scaling"  # Gemma 3's; the second name is ours
_SHARED_KEYS = ("rope_theta", "partial_rotary_factor")
_SCALING_KEYS = {
    *("rope_type", "type", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "attn_factor", "mscale", "mscale_all_dim", "finetuned"),
    *("short_factor", "long_factor"),
}
SCALINGS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
FIXED_SCALINGS = ("default", "linear", "llama3", "yarn")  # whose rows do not depend on a sequence's length
_FACTORS = kinds.Kind("a list of positive numbers", lambda values: tuple(map(kinds.POSITIVE_NUMBER.normalise, values)))


def flatten_rotary(values: dict[str, Any]) -> dict[str, Any]:
    """Respell in transformers 4's way, where each setting has one place and so an override cannot miss it."""
    flat = dict(values)
    if "rope_parameters" not in flat and "rope_scaling" not in flat:
        return flat
    parameters = flat.pop("rope_parameters", None)
    if flat.get("model_type", "gemma3_text") in ("gemma3_text", "gemma4_text"):  # an override names no type
        parameters = _of_full_layers(parameters, flat)
        flat["rope_scaling"] = _of_full_layers(flat.get("rope_scaling"), flat)
    scaling = flat["rope_scaling"] = flat.get("rope_scaling") or parameters
    for inner in (parameters, scaling):
        if isinstance(inner, dict):
            flat |= {key: inner[key] for key in _SHARED_KEYS if inner.get(key) is not None}
    if isinstance(scaling, dict):
        flat["rope_scaling"] = {key: value for key, value in scaling.items() if key not in _SHARED_KEYS}
    return flat


def _of_full_layers(parameters: Any, flat: dict[str, Any]) -> Any:
    """Gemma has parameters for each type of layer. Those of its window layers move into `flat`."""
    if not isinstance(parameters, dict) or not parameters.keys() & {"full_attention", "sliding_attention"}:
        return parameters
    flat[WINDOW_SCALING] = own = parameters.get("sliding_attention")
    if isinstance(own, dict) and "rope_theta" in own:
        flat[WINDOW_THETA] = own["rope_theta"]
        flat[WINDOW_SCALING] = {key: value for key, value in own.items() if key != "rope_theta"}
    return parameters.get("full_attention")


def read_rotary(
    config: Entries, size: int, max_positions: int, theta: float = 10000.0, scalings: Sequence[str] = SCALINGS
) -> tuple[RotaryConfig, int]:
    """The rotation of `size` channels, and the context length that its scaling gives."""
    if size < 2 or size % 2:
        raise config.error(
            f"the head size and partial_rotary_factor leave {size} channels to rotate, not an even number"
        )
    values = config.get("rope_scaling", kinds.MAPPING, {})
    entries = Entries(values, f"the rotary scaling of {config.origin}", config.remedy)
    known = kinds.choice(*scalings)
    scaling = entries.get("rope_type", known) or entries.get("type", known, "default")
    for key in sorted(values.keys() - _SCALING_KEYS):
        entries.require_neutral(key)

    rotary = RotaryConfig(size=size, theta=config.number("rope_theta", theta), scaling=scaling)
    if rotary.theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {rotary.theta}")
    if scaling == "default":
        if "rope_type" not in values and "type" not in values:
            entries.require_neutral("factor", 1)  # a factor with no type to apply it
        return rotary, max_positions

    if scaling == "proportional":
        share = config.get("partial_rotary_factor", kinds.FRACTION, 1.0)
        return dataclasses.replace(rotary, factor=entries.number("factor", 1), turning_share=share), max_positions

    trained_length = config.count(
        "original_max_position_embeddings", entries.count("original_max_position_embeddings", max_positions)
    )
    if scaling == "longrope":
        return _with_longrope(rotary, entries, trained_length, max_positions), max_positions
    if entries.get("factor") is None and scaling != "yarn":
        raise entries.error(f"{scaling} scaling needs a factor")
    factor = entries.number("factor", max_positions / trained_length)
    if not 1 <= factor <= 2**20:
        raise entries.error(f"factor must be from 1 to 2^20, not {factor}")
    rotary = dataclasses.replace(rotary, factor=factor)

    if scaling == "linear":
        return rotary, int(max_positions * factor)
    if scaling == "dynamic":
        if size == 2:
            raise entries.error("dynamic scaling needs more than 2 channels to rotate")
        return dataclasses.replace(rotary, trained_length=max_positions), int(max_positions * factor)
    rotary = dataclasses.replace(rotary, trained_length=trained_length)
    if scaling == "llama3":
        return _with_llama3(rotary, entries), max_positions
    return _with_yarn(rotary, entries), max(max_positions, int(trained_length * factor))


def _with_llama3(rotary: RotaryConfig, entries: Entries) -> RotaryConfig:
    low, high = entries.number("low_freq_factor", 0), entries.number("high_freq_factor", 0)
    if not 0 < low < high:
        raise entries.error("llama3 scaling needs a low_freq_factor and a greater high_freq_factor")
    return dataclasses.replace(rotary, low_freq_factor=low, high_freq_factor=high)


def _with_longrope(rotary: RotaryConfig, entries: Entries, trained_length: int, max_positions: int) -> RotaryConfig:
    def factors(key: str) -> tuple[float, ...]:
        values: tuple[float, ...] = entries.get(key, _FACTORS, ())
        if len(values) != rotary.size // 2:
            raise entries.error(f"{key} must list {rotary.size // 2} numbers, one for each pair of rotated channels")
        return values

    if trained_length < 2:
        raise entries.error("longrope scaling needs an original_max_position_embeddings above 1")
    factor = max(entries.number("factor", max_positions / trained_length), 1)
    return dataclasses.replace(
        rotary,
        trained_length=trained_length,
        short_factors=factors("short_factor"),
        long_factors=factors("long_factor"),
        attention_factor=entries.number("attention_factor", math.sqrt(1 + math.log(factor, trained_length))),
    )


def _with_yarn(rotary: RotaryConfig, entries: Entries) -> RotaryConfig:
    def magnitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(rotary.factor)

    def nonzero(key: str, default: float) -> float:
        """transformers reads a zero here as an absent value."""
        return default if entries.get(key) == 0 else entries.number(key, default)

    mscale, mscale_all_dim = nonzero("mscale", 0), nonzero("mscale_all_dim", 0)
    derived = magnitude(mscale) / magnitude(mscale_all_dim) if mscale and mscale_all_dim else magnitude(1)
    beta_fast, beta_slow = nonzero("beta_fast", 32), nonzero("beta_slow", 1)
    if not 2**-20 <= beta_slow <= beta_fast <= 2**20:
        raise entries.error("beta_fast must be at least beta_slow, and both from 2^-20 to 2^20")
    return dataclasses.replace(
        rotary,
        beta_fast=beta_fast,
        beta_slow=beta_slow,
        truncate=entries.switch("truncate", True),
        # attn_factor is the multiplier of YaRN's authors, which some checkpoints carry and transformers passes over.
        attention_factor=entries.number("attention_factor", derived * entries.number("attn_factor", 1)),
    )
