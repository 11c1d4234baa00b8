"""Mixtral: Mistral with experts in the place of every MLP."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Norm
from tokenmill.layers.blocks import Mixture
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, llama_attention, pre_norm_decoder
from tokenmill.models.experts import ExpertsLayout, mixture
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS
LAYOUT = ExpertsLayout(halves=("w1", "w3"), down="w2")


def build(config: ModelConfig, weights: Weights) -> Decoder:
    def experts(_: int, layer: Weights, norm: Norm) -> Mixture:
        has_new_name = layer.checkpoint.has_matrix(f"{layer.prefix}mlp.gate")  # transformers 5's
        return mixture(layer / ("mlp" if has_new_name else "block_sparse_moe"), norm, LAYOUT, config.activation)

    return pre_norm_decoder(weights, llama_attention(qkv_bias=False, output_bias=False, qk_norm=False), experts)
