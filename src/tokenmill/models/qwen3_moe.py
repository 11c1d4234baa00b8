"""Qwen3-MoE: Qwen3's attention, and experts in the place of most MLPs or all."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Norm
from tokenmill.layers.blocks import Mixture, Mlp
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, gated_mlp, llama_attention, pre_norm_decoder
from tokenmill.models.experts import ExpertsLayout, mixture
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    def mlp(index: int, layer: Weights, norm: Norm) -> Mlp | Mixture:
        if config.experts is None or index not in config.experts.layers:
            return gated_mlp(layer / "mlp", norm)
        return mixture(layer / "mlp", norm, ExpertsLayout(), config.activation)

    bias = config.attention_bias
    return pre_norm_decoder(weights, llama_attention(qkv_bias=bias, output_bias=bias, qk_norm=True), mlp)
