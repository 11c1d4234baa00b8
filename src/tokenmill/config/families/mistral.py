"""Mistral and Mixtral."""

from dataclasses import replace
from functools import partial

from tokenmill.config.entries import Entries
from tokenmill.config.families.common import (
    layer_windows,
    read_experts,
    rotary_decoder,
    uniform_windows,
    window_size,
)
from tokenmill.config.model import ModelConfig

_decoder = partial(rotary_decoder, vocab_size=32000, intermediate_size=14336, max_positions=131072, kv_heads=8)


def mistral(config: Entries) -> ModelConfig:
    model = _decoder(config, "mistral")
    window = window_size(config, 4096)
    # With layer_types, transformers takes it for Ministral, which differs in nothing else.
    return replace(model, windows=layer_windows(config, window, [window is not None] * model.num_layers))


def mixtral(config: Entries) -> ModelConfig:
    model = _decoder(config, "mixtral", norm_eps=1e-5, theta=1e6)
    return replace(
        model,
        windows=uniform_windows(config, window_size(config, None), model.num_layers),
        experts=read_experts(
            config, count=8, num_chosen=2, size=model.intermediate_size, layers=range(model.num_layers)
        ),
    )
