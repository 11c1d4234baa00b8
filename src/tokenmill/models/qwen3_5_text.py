"""Qwen3.5: Gated DeltaNet in most layers and gated attention in the rest, then an MLP or experts with a shared one."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import DeltaSpec, Norm
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import Attention, FeedForward, Recurrence, SharedExpert
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import (
    ROTARY_BUFFERS,
    attention_spec,
    gated_mlp,
    pre_norm_decoder,
    qkv_projections,
    self_attention,
)
from tokenmill.models.experts import ExpertsLayout, mixture
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS
NORM_OFFSET = 1.0  # of every norm but the one within Gated DeltaNet


def is_unused(config: ModelConfig, name: str) -> bool:
    return name.removeprefix("model.").startswith("mtp.")  # the multi-token head


def build(config: ModelConfig, weights: Weights) -> Decoder:
    def attention(index: int, layer: Weights, norm: Norm) -> Attention | Recurrence:
        if config.is_recurrent(index):
            return delta_net(layer / "linear_attn", norm)
        return gated_attention(index, layer / "self_attn", norm)

    return pre_norm_decoder(
        weights, attention, lambda _, layer, norm: feed_forward(layer / "mlp", norm), norm_offset=NORM_OFFSET
    )


def gated_attention(index: int, weights: Weights, norm: Norm) -> Attention:
    config, bias = weights.config, weights.config.attention_bias
    query_norm, key_norm = (
        weights.rms_norm(name, config.head_size, config.norm_eps, offset=NORM_OFFSET) for name in ("q_norm", "k_norm")
    )
    spec = attention_spec(config, weights, index, query_norm=query_norm, key_norm=key_norm)
    with_gates = Axis.of_heads(config.num_heads, 2 * config.head_size, weights.peers.shards)
    qkv = qkv_projections(weights) | {"q_proj": with_gates}
    return self_attention(weights, spec, norm, qkv_bias=bias, output_bias=bias, qkv=qkv)


def delta_net(weights: Weights, norm: Norm) -> Recurrence:
    config, shards, hidden = weights.config.recurrent, weights.peers.shards, weights.config.hidden_size
    assert config is not None
    heads = Axis.of_heads(config.num_value_heads, 1, shards)
    keys = Axis.of_heads(config.num_key_heads, config.key_size, shards)
    values = Axis.of_heads(config.num_value_heads, config.value_size, shards)
    convolved = Axis.joined(keys, keys, values)
    spec = DeltaSpec(
        keys.num_held // config.key_size,
        heads.num_held,
        config.key_size,
        config.value_size,
        convolution=weights.floats(
            "conv1d.weight", convolved, 1, config.convolution_width, then=lambda taps: taps[:, 0].T.contiguous()
        ),
        decay_rates=weights.floats("A_log", heads, then=lambda logs: logs.exp()),
        step_bias=weights.floats("dt_bias", heads),
        norm=weights.rms_norm("norm", config.value_size, weights.config.norm_eps),
    )
    return Recurrence(
        weights.kernels,
        weights.linear({"in_proj_qkv": convolved, "in_proj_z": values}, hidden, bias=False, norm=norm),
        weights.linear({"in_proj_b": heads, "in_proj_a": heads}, hidden, bias=False, norm=norm, in_floats=True),
        spec,
        weights.linear({"out_proj": hidden}, values, bias=False),
    )


def feed_forward(weights: Weights, norm: Norm) -> FeedForward:
    config = weights.config
    if config.experts is None:
        return gated_mlp(weights, norm)
    score = weights.linear({"shared_expert_gate": 1}, config.hidden_size, bias=False, norm=norm, in_floats=True)
    mlp = gated_mlp(
        weights / "shared_expert", norm, inner=Axis.shared_out(config.experts.shared_size, weights.peers.shards)
    )
    shared = SharedExpert(score, mlp.up, mlp.down.as_term())
    return mixture(weights, norm, ExpertsLayout(), config.activation, shared=shared)
