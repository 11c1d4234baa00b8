"""Phi-1 to Phi-4."""

from dataclasses import replace

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import (
    rotary_decoder,
    uniform_windows,
    window_size,
)
from tokenmill.config.model import ModelConfig


def phi(config: Entries) -> ModelConfig:
    model = rotary_decoder(
        config,
        "phi",
        vocab_size=51200,
        intermediate_size=8192,
        max_positions=2048,
        hidden_size=2048,
        layers=24,
        activation="gelu_tanh",
        rotary_share=config.get("partial_rotary_factor", kinds.FRACTION, 0.5),
    )
    return replace(
        model,
        gated_mlp=False,
        norm_eps=config.number("layer_norm_eps", 1e-5),
        qk_layernorm=config.switch("qk_layernorm", False),
    )


def phi3(config: Entries) -> ModelConfig:
    scaling = config.get("rope_scaling", kinds.MAPPING, {})
    if (scaling.get("rope_type") or scaling.get("type")) in ("su", "yarn"):  # what Phi-3 first called LongRoPE
        config = config.with_values({**config.values, "rope_scaling": scaling | {"rope_type": "longrope"}})
    model = rotary_decoder(
        config.with_values({"original_max_position_embeddings": 4096, **config.values}),
        "phi3",
        vocab_size=32064,
        intermediate_size=8192,
        max_positions=4096,
        hidden_size=3072,
        norm_eps=1e-5,
        rotary_share=config.get("partial_rotary_factor", kinds.FRACTION, 1.0),
    )
    for key in ("attention_bias", "mlp_bias", "lm_head_bias"):
        config.require_neutral(key, False)
    window = window_size(config, None)
    if window is not None and window >= model.context_length:  # how the long versions say that they have none
        window = None
    return replace(model, windows=uniform_windows(config, window, model.num_layers))
