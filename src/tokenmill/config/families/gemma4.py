"""Gemma 4."""

from dataclasses import replace
from typing import Any

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import gemma_decoder, layer_windows, read_experts, window_size
from tokenmill.config.model import ExpertsConfig, ModelConfig, RotaryConfig
from tokenmill.config.rotary import FIXED_SCALINGS, WINDOW_SCALING, WINDOW_THETA, read_rotary

_FULL_ROTARY = {"rope_scaling": {"rope_type": "proportional"}, "partial_rotary_factor": 0.25}
_ROTARY_KEYS = ("rope_theta", *_FULL_ROTARY)


def gemma4_text(config: Entries) -> ModelConfig:
    config.require_neutral("use_bidirectional_attention", "vision")
    unrotated = config.with_values({key: value for key, value in config.values.items() if key not in _ROTARY_KEYS})
    model = gemma_decoder(unrotated, "gemma4_text", vocab_size=262144, layers=30)
    slides = [(layer + 1) % 6 != 0 for layer in range(model.num_layers)]
    windows = (*layer_windows(config, window_size(config, 512), slides)[:-1], None)  # whatever the last one's type says
    model = replace(model, windows=windows, keys_as_values=config.switch("attention_k_eq_v", False))
    num_kv_heads, head_size = _full_heads(config, model)
    return replace(
        model,
        full_heads=(num_kv_heads, head_size),
        cache_owners=_cache_owners(config, windows),
        rotary=_rotary(config, model, head_size),
        experts=_experts(config, model) if config.switch("enable_moe_block", False) else None,
        layer_inputs=_layer_inputs(config, model),
        looks_ahead=config.get("use_bidirectional_attention") == "vision",
        widens_sharers=config.switch("use_double_wide_mlp", False),
    )


def _full_heads(config: Entries, model: ModelConfig) -> tuple[int, int]:
    """Published checkpoints have two entries for them, which transformers saves again as per_layer_config."""
    by_layer = config.get("per_layer_config", kinds.MAPPING, {})
    if "per_layer_config" not in config.values:
        num_kv_heads = config.count("num_global_key_value_heads", model.num_kv_heads)
        return num_kv_heads if model.keys_as_values else model.num_kv_heads, config.count("global_head_dim", 512)

    def heads(values: Any) -> tuple[int, int]:
        if not isinstance(values, dict) or values.keys() - {"num_key_value_heads", "head_dim"}:
            raise config.error("per_layer_config may set only head_dim and num_key_value_heads")
        own = Entries(values, f"the per_layer_config of {config.origin}", config.remedy)
        return own.count("num_key_value_heads", model.num_kv_heads), own.count("head_dim", model.head_size)

    by_number = {key.lstrip("0") or "0": values for key, values in by_layer.items()}
    found = [heads(by_number.pop(str(layer), {})) for layer in range(model.num_layers)]
    if by_number or found != [found[-1] if window is None else heads({}) for window in model.windows]:
        raise config.error("per_layer_config must give all full_attention layers the same heads, and name no others")
    return found[-1]


def _cache_owners(config: Entries, windows: tuple[int | None, ...]) -> tuple[int, ...]:
    """Each of the last layers reads the keys of the nearest one of its type that has its own."""
    num_sharers = config.get("num_kv_shared_layers", kinds.integer(0, len(windows)), 0)
    num_owners = len(windows) - num_sharers
    last = {window: layer for layer, window in enumerate(windows[:num_owners])}
    if last.keys() != set(windows):
        raise config.error(f"num_kv_shared_layers={num_sharers} leaves a type of layer with no keys to read")
    return (*range(num_owners), *(last[window] for window in windows[num_owners:])) if num_sharers else ()


def _rotary(config: Entries, model: ModelConfig, full_head_size: int) -> RotaryConfig:
    def read(values: dict[str, Any], size: int, theta: float) -> RotaryConfig:
        entries = config.with_values(values)
        rotary, _ = read_rotary(entries, size, model.context_length, theta, (*FIXED_SCALINGS, "proportional"))
        if rotary.scaling != "proportional":
            entries.require_neutral("partial_rotary_factor", 1)
        return rotary

    full = dict(config.values) | ({} if config.get("rope_scaling") is not None else _FULL_ROTARY)
    windowed = {"rope_theta": config.get(WINDOW_THETA), "rope_scaling": config.get(WINDOW_SCALING)}
    return replace(read(full, full_head_size, 1e6), of_window_layers=read(windowed, model.head_size, 1e4))


def _experts(config: Entries, model: ModelConfig) -> ExpertsConfig:
    size = config.count("moe_intermediate_size", config.count("expert_intermediate_size", 0))
    if not (size and config.get("num_experts") and config.get("top_k_experts")):
        raise config.error("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    layers = range(model.num_layers)
    experts = read_experts(config, count=0, num_chosen=0, size=size, layers=layers, chosen_key="top_k_experts")
    return replace(experts, beside_mlp=True)


def _layer_inputs(config: Entries, model: ModelConfig) -> tuple[int, int] | None:
    key = "hidden_size_per_layer_input"
    size = config.get(key, kinds.integer(0), 0 if key in config.values else 256)
    if not size:
        return None
    rows = config.count("vocab_size_per_layer_input", 262144)
    if rows < model.vocab_size:
        raise config.error(f"vocab_size_per_layer_input ({rows}) is less than vocab_size ({model.vocab_size})")
    return rows, size
