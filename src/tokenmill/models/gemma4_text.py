"""Gemma 4: Gemma 3's layers, with larger heads where they have no window.

Some sizes also have layers that share a cache, inputs for each layer, or experts beside the MLP.
"""

from dataclasses import replace

from tokenmill.config.adapter_names import is_idle
from tokenmill.config.model import ModelConfig
from tokenmill.errors import ValidationError
from tokenmill.kernels.operands import AttentionSpec, Norm
from tokenmill.layers.blocks import Attention, DecoderLayer, FeedForward, MlpAndMixture, SandwichLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.layer_inputs import LayerInputs, LayerWithInputs
from tokenmill.models.common import attention_spec, embedding_factor, gated_mlp, qkv_projections, self_attention
from tokenmill.models.experts import ExpertsLayout, mixture
from tokenmill.models.loader import Weights


def is_unused(config: ModelConfig, name: str) -> bool:
    return is_idle(name, config.cache_owners)


def build(config: ModelConfig, weights: Weights) -> Decoder:
    if weights.peers.stages.size > 1 and config.layer_inputs:
        raise ValidationError(
            "A Gemma 4 with per-layer inputs cannot run in a pipeline; use tensor_parallel_size.",
            parameter="pipeline_parallel_size",
        )
    model, kernels, hidden = weights.below_optional("model"), weights.kernels, config.hidden_size
    inputs = _layer_inputs(model, *config.layer_inputs) if config.layer_inputs else None
    specs: dict[int, AttentionSpec] = {}

    def layer(index: int, scope: Weights) -> DecoderLayer:
        owner = specs.get(config.cache_owners[index]) if config.cache_owners else None
        attention = _attention(index, scope / "self_attn", _norm(scope, "input_layernorm"), owner)
        specs[index] = attention.spec
        norms = _norm(scope, "post_attention_layernorm"), _norm(scope, "post_feedforward_layernorm")
        parts = attention, _feed_forward(scope), kernels, *norms
        factor = replace(scope, is_held=True).read("layer_scalar", 1).item()
        if inputs is None:
            return SandwichLayer(*parts, factor)
        size = len(inputs.norm.gain)
        return LayerWithInputs(
            *parts,
            inputs=inputs,
            columns=range(index * size, (index + 1) * size),
            gate=scope.linear({"per_layer_input_gate": size}, hidden, bias=False, activation=config.activation),
            projection=scope.linear({"per_layer_projection": hidden}, size, bias=False),
            norm=_norm(scope, "post_per_layer_input_norm"),
            last_factor=factor,
        )

    (tokens, head), factor = model.vocabulary("embed_tokens"), embedding_factor(weights, hidden)
    return Decoder(
        embed=lambda batch: kernels.scale(tokens(batch.token_ids, batch.routing), factor),
        layers=model.layers("layers", layer),
        logits=head.after(_norm(model, "norm"), soft_cap=config.logit_cap),
        rotary=weights.rotary,
    )


def _norm(weights: Weights, name: str, size: int | None = None) -> Norm:
    return weights.rms_norm(name, size or weights.config.hidden_size, weights.config.norm_eps)


def _attention(index: int, weights: Weights, norm: Norm, owner: AttentionSpec | None) -> Attention:
    config, bias = weights.config, weights.config.attention_bias
    query_norm = _norm(weights, "q_norm", config.head_size)
    if owner is None:
        key_norm = _norm(weights, "k_norm", config.head_size)
        spec = attention_spec(
            config, weights, index, scale=1.0, query_norm=query_norm, key_norm=key_norm, normed_values=True
        )
    else:
        spec = replace(owner, projections="q", query_norm=query_norm, key_norm=None, normed_values=False)
    qkv = {name: axis for name, axis in qkv_projections(weights).items() if name[0] in spec.projections}
    return self_attention(weights, spec, norm, qkv_bias=bias, output_bias=bias, qkv=qkv)


def _feed_forward(layer: Weights) -> FeedForward:
    config, mlp = layer.config, gated_mlp(layer / "mlp", _norm(layer, "pre_feedforward_layernorm"))
    if config.experts is None:
        return mlp
    router_gain = layer.vector("router.scale", config.hidden_size, lambda gain: gain.float() * config.hidden_size**-0.5)
    experts = mixture(
        layer,
        _norm(layer, "pre_feedforward_layernorm_2"),
        ExpertsLayout(router="router.proj"),
        config.activation,
        router_norm=Norm(router_gain, config.norm_eps),
        scales=layer.floats("router.per_expert_scale", config.experts.count),
    )
    mlp_norm, experts_norm = _norm(layer, "post_feedforward_layernorm_1"), _norm(layer, "post_feedforward_layernorm_2")
    return MlpAndMixture(layer.kernels, mlp, mlp_norm, experts, experts_norm)


def _layer_inputs(model: Weights, rows: int, size: int) -> LayerInputs:
    config, width = model.config, model.config.num_layers * size
    return LayerInputs(
        model.kernels,
        model.shared_out_embedding("embed_tokens_per_layer", rows, width),
        embedding_factor(model, size),
        model.linear({"per_layer_model_projection": width}, config.hidden_size, bias=False),
        # Dividing the projection by the root of the hidden size, as transformers does, changes only the norm's eps.
        model.rms_norm("per_layer_projection_norm", size, config.norm_eps * config.hidden_size),
    )
