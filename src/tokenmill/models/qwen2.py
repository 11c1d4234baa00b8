"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from tokenmill.config.model import ModelConfig
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, llama_style
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    return llama_style(config, weights, qkv_bias=True, output_bias=False, mlp_bias=False, qk_norm=False)
