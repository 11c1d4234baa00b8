"""What several families have in common."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import AttentionSpec, Norm
from tokenmill.layers.axis import Axis
from tokenmill.layers.blocks import Attention, DecoderLayer, FeedForward, Mlp, Recurrence
from tokenmill.layers.decoder import Decoder
from tokenmill.models.loader import Weights
from tokenmill.weights.quantised.cache_scales import read_cache_scales

ROTARY_BUFFERS = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

_Built = TypeVar("_Built")
Block = Callable[[int, Weights, Norm], _Built]  # builds one from its layer's number and weights, and the norm before it


def attention_spec(
    config: ModelConfig,
    weights: Weights,
    layer: int,
    *,
    scale: float | None = None,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
    sinks: Tensor | None = None,
    normed_values: bool = False,
) -> AttentionSpec:
    """`weights` are those of the layer's attention module."""
    key_scale, value_scale = read_cache_scales(
        weights.checkpoint,
        weights.prefix,
        config.num_kv_heads,
        keys_normed=key_norm is not None,
        values_normed=normed_values,
    )
    rotary, window = weights.rotary, config.windows[layer]
    return AttentionSpec(
        weights.queries.num_held // config.head_size,
        weights.keys.num_held // config.head_size,
        config.head_size,
        scale=config.head_size**-0.5 if scale is None else scale,
        rotary=None if rotary is None else rotary.table if window is None else rotary.window_table,
        query_norm=query_norm,
        key_norm=key_norm,
        normed_values=normed_values,
        window=window,
        soft_cap=config.score_cap,
        projections=config.projections_of(layer),
        gated=config.gated_attention,
        looks_ahead=config.looks_ahead and window is not None,
        sinks=sinks,
        key_scale=key_scale,
        value_scale=value_scale,
    )


def qkv_projections(weights: Weights) -> dict[str, Axis]:
    return {"q_proj": weights.queries, "k_proj": weights.keys, "v_proj": weights.keys}


def self_attention(
    weights: Weights,
    spec: AttentionSpec,
    norm: Norm,
    *,
    qkv_bias: bool,
    output_bias: bool,
    qkv: Mapping[str, Axis] | None = None,
) -> Attention:
    """`weights` are those of the attention module."""
    hidden = weights.config.hidden_size
    return Attention(
        weights.kernels,
        weights.linear(qkv or qkv_projections(weights), hidden, bias=qkv_bias, norm=norm),
        spec,
        weights.linear({"o_proj": hidden}, weights.queries, bias=output_bias),
    )


def gated_mlp(
    weights: Weights,
    norm: Norm,
    *,
    bias: bool = False,
    halves: Mapping[str, Axis] | None = None,
    inner: Axis | None = None,
) -> Mlp:
    """`weights` are those of the MLP's module."""
    config, inner = weights.config, inner or weights.inner
    halves = halves or {"gate_proj": inner, "up_proj": inner}
    return Mlp(
        weights.linear(halves, config.hidden_size, bias=bias, norm=norm, activation=config.activation, gated=True),
        weights.linear({"down_proj": config.hidden_size}, inner, bias=bias),
    )


def llama_attention(*, qkv_bias: bool, output_bias: bool, qk_norm: bool) -> Block[Attention]:
    def attention(index: int, layer: Weights, norm: Norm) -> Attention:
        config, scope = layer.config, layer / "self_attn"
        query_norm = scope.rms_norm("q_norm", config.head_size, config.norm_eps) if qk_norm else None
        key_norm = scope.rms_norm("k_norm", config.head_size, config.norm_eps) if qk_norm else None
        spec = attention_spec(config, scope, index, query_norm=query_norm, key_norm=key_norm)
        return self_attention(scope, spec, norm, qkv_bias=qkv_bias, output_bias=output_bias)

    return attention


def pre_norm_decoder(
    weights: Weights, attention: Block[Attention | Recurrence], mlp: Block[FeedForward], *, norm_offset: float = 0.0
) -> Decoder:
    """RMSNorm before each block and before the head, under Llama's names."""
    model, config = weights.below_optional("model"), weights.config

    def norm(scope: Weights, name: str) -> Norm:
        return scope.rms_norm(name, config.hidden_size, config.norm_eps, offset=norm_offset)

    def layer(index: int, scope: Weights) -> DecoderLayer:
        return DecoderLayer(
            attention(index, scope, norm(scope, "input_layernorm")),
            mlp(index, scope, norm(scope, "post_attention_layernorm")),
        )

    tokens, head = model.vocabulary("embed_tokens")
    return Decoder(
        embed=lambda batch: tokens(batch.token_ids, batch.routing),
        layers=model.layers("layers", layer),
        logits=head.after(norm(model, "norm")),
        rotary=weights.rotary,
    )


def embedding_factor(weights: Weights, size: int) -> float:
    """Gemma's, which is rounded as it was in training."""
    return torch.tensor(size**0.5, dtype=weights.kernels.dtype, device="cpu").item()


def llama_style(
    config: ModelConfig, weights: Weights, *, qkv_bias: bool, output_bias: bool, mlp_bias: bool, qk_norm: bool
) -> Decoder:
    """RMSNorm before rotary attention and before a gated MLP."""
    attention = llama_attention(qkv_bias=qkv_bias, output_bias=output_bias, qk_norm=qk_norm)
    return pre_norm_decoder(weights, attention, lambda _, layer, norm: gated_mlp(layer / "mlp", norm, bias=mlp_bias))
