"""Phi-3, 3.5 and 4: Llama with one module for queries, keys and values, and one for the MLP's gates and values."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Norm
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import Attention, Mlp
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, attention_spec, gated_mlp, pre_norm_decoder, self_attention
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    def attention(index: int, layer: Weights, norm: Norm) -> Attention:
        scope, qkv = layer / "self_attn", {"qkv_proj": Axis.joined(layer.queries, layer.keys, layer.keys)}
        spec = attention_spec(config, scope, index)
        return self_attention(scope, spec, norm, qkv=qkv, qkv_bias=False, output_bias=False)

    def mlp(_: int, layer: Weights, norm: Norm) -> Mlp:
        return gated_mlp(layer / "mlp", norm, halves={"gate_up_proj": layer.inner.repeated(2)})

    return pre_norm_decoder(weights, attention, mlp)
