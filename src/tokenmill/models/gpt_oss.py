"""gpt-oss: a sink in each head's softmax, a window in every other layer, and experts with biases and clamped gates."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Norm
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import Attention, Mixture
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, attention_spec, pre_norm_decoder, self_attention
from tokenmill.models.experts import ExpertsLayout, mixture
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS
LAYOUT = ExpertsLayout(router="router", bias=True, interleaved=True, transposed=True)


def build(config: ModelConfig, weights: Weights) -> Decoder:
    heads, bias = Axis.of_heads(config.num_heads, 1, weights.peers.shards), config.attention_bias

    def attention(index: int, layer: Weights, norm: Norm) -> Attention:
        scope = layer / "self_attn"
        spec = attention_spec(config, scope, index, sinks=scope.floats("sinks", heads))
        return self_attention(scope, spec, norm, qkv_bias=bias, output_bias=bias)

    def experts(_: int, layer: Weights, norm: Norm) -> Mixture:
        return mixture(layer / "mlp", norm, LAYOUT, "clamped_swiglu")

    return pre_norm_decoder(weights, attention, experts)
