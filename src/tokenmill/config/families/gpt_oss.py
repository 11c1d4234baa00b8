"""gpt-oss."""

from dataclasses import replace

from tokenmill.config.entries import Entries
from tokenmill.config.families.common import checkpoint_dtype, layer_windows, read_experts, rotary_decoder, window_size
from tokenmill.config.model import CLAMP, ModelConfig

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Entries) -> ModelConfig:
    config.require_neutral("hidden_act", "silu")
    config.require_neutral("swiglu_limit", CLAMP)
    config.require_neutral("swiglu_alpha", 1.702)
    model = rotary_decoder(
        config.with_values({**config.values, "rope_scaling": config.get("rope_scaling", default=_YARN)}),
        "gpt_oss",
        vocab_size=201088,
        intermediate_size=2880,
        max_positions=131072,
        hidden_size=2880,
        layers=36,
        heads=64,
        kv_heads=8,
        head_size=64,
        norm_eps=1e-5,
        theta=150000.0,
    )
    layers = range(model.num_layers)
    return replace(
        model,
        checkpoint_dtype=checkpoint_dtype(config, "bfloat16"),  # OpenAI's files name none
        windows=layer_windows(config, window_size(config, 128), [layer % 2 == 0 for layer in layers]),
        experts=read_experts(config, count=128, num_chosen=4, size=model.intermediate_size, layers=layers),
        attention_bias=config.switch("attention_bias", True),
    )
