"""Mistral: Llama with no biases, and in some versions a sliding window."""

from tokenmill.config.model import ModelConfig
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, llama_style
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    return llama_style(config, weights, qkv_bias=False, output_bias=False, mlp_bias=False, qk_norm=False)
