"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import (
    layer_windows,
    read_experts,
    rotary_decoder,
    uniform_windows,
    window_size,
)
from tokenmill.config.model import ModelConfig


def qwen2(config: Entries) -> ModelConfig:
    return _qwen(config, "qwen2", head_size=None)


def qwen3(config: Entries) -> ModelConfig:
    model = _qwen(config, "qwen3", head_size=128)
    return replace(model, attention_bias=config.switch("attention_bias", False))


def qwen3_moe(config: Entries) -> ModelConfig:
    model = rotary_decoder(
        config,
        "qwen3_moe",
        vocab_size=151936,
        intermediate_size=6144,
        max_positions=32768,
        hidden_size=2048,
        layers=24,
        kv_heads=4,
    )
    step, dense = config.count("decoder_sparse_step", 1), config.get("mlp_only_layers", default=[])
    if not isinstance(dense, list) or not all(isinstance(layer, int) for layer in dense):
        raise config.error("mlp_only_layers must list the numbers of layers")
    experts = read_experts(
        config,
        count=128,
        num_chosen=8,
        size=config.count("moe_intermediate_size", 768),
        layers=(layer for layer in range(step - 1, model.num_layers, step) if layer not in dense),
        renormalised=config.switch("norm_topk_prob", False),
    )
    return replace(
        model,
        windows=uniform_windows(config, _window(config), model.num_layers),
        experts=experts if experts.layers else None,
        attention_bias=config.switch("attention_bias", False),
    )


def _qwen(config: Entries, family: str, head_size: int | None) -> ModelConfig:
    model = rotary_decoder(
        config,
        family,
        vocab_size=151936,
        intermediate_size=22016,
        max_positions=32768,
        kv_heads=32,
        head_size=head_size,
    )
    window, first_sliding = _window(config), config.get("max_window_layers", kinds.integer(0), 28)
    implied = [window is not None and layer >= first_sliding for layer in range(model.num_layers)]
    return replace(model, windows=layer_windows(config, window, implied))


def _window(config: Entries) -> int | None:
    config.require_neutral("dual_chunk_attention_config", {})
    return window_size(config, 4096) if config.switch("use_sliding_window", False) else None
