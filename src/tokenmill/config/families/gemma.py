"""Gemma 3."""

from dataclasses import replace

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import GEMMA_POSITIONS, gemma_decoder, layer_windows, window_size
from tokenmill.config.model import ModelConfig, RotaryConfig
from tokenmill.config.rotary import WINDOW_SCALING, WINDOW_THETA, read_rotary


def gemma3_text(config: Entries) -> ModelConfig:
    config.require_neutral("use_bidirectional_attention", False)
    model = gemma_decoder(config, "gemma3_text", vocab_size=262208, layers=26, theta=1e6)
    assert model.rotary is not None
    context_length = config.count("max_position_embeddings", GEMMA_POSITIONS)  # Gemma's includes the scaling
    period = config.count("sliding_window_pattern", 6)
    slides = [(layer + 1) % period != 0 for layer in range(model.num_layers)]
    return replace(
        model,
        context_length=context_length,
        windows=layer_windows(config, window_size(config, 4096), slides),
        rotary=_with_window_layers(config, model.rotary, context_length),
        score_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        score_cap=config.get("attn_logit_softcapping", kinds.POSITIVE_NUMBER),
        fits_float16=False,
    )


def _with_window_layers(config: Entries, rotary: RotaryConfig, max_positions: int) -> RotaryConfig:
    values = {"rope_theta": config.number(WINDOW_THETA, 10000.0), "rope_scaling": config.get(WINDOW_SCALING)}
    own, _ = read_rotary(config.with_values(values), rotary.size, max_positions)
    for scaling in (rotary.scaling, own.scaling):
        if scaling in ("dynamic", "longrope"):  # their rows depend on a sequence's length, and serve one table
            raise config.error(f"{scaling} rotary scaling is not supported for Gemma 3")
    return replace(rotary, of_window_layers=own)
