"""Llama."""

from dataclasses import replace

from tokenmill.config.entries import Entries
from tokenmill.config.families.common import (
    rotary_decoder,
    uniform_windows,
)
from tokenmill.config.model import ModelConfig


def llama(config: Entries) -> ModelConfig:
    model = rotary_decoder(config, "llama", vocab_size=32000, intermediate_size=11008, max_positions=2048)
    config.require_neutral("rope_interleaved", False)
    if config.count("sliding_window", model.context_length) < model.context_length:
        config.require_neutral("sliding_window")
    return replace(
        model,
        windows=uniform_windows(config, None, model.num_layers),
        attention_bias=config.switch("attention_bias", False),
        mlp_bias=config.switch("mlp_bias", False),
    )
