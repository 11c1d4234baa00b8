"""Qwen3: each head of queries and keys is normalised before it is rotated."""

from tokenmill.config.model import ModelConfig
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, llama_style
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    bias = config.attention_bias
    return llama_style(config, weights, qkv_bias=bias, output_bias=bias, mlp_bias=False, qk_norm=True)
