"""Gemma 3: norms after each block as well as before, scaled embeddings, and a window in most layers."""

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Norm
from tokenmill.layers.blocks import Attention, DecoderLayer, SandwichLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.models.common import ROTARY_BUFFERS, attention_spec, embedding_factor, gated_mlp, self_attention
from tokenmill.models.loader import Weights

UNUSED = ROTARY_BUFFERS


def build(config: ModelConfig, weights: Weights) -> Decoder:
    model, kernels, bias = weights.below_optional("model"), weights.kernels, config.attention_bias

    def norm(scope: Weights, name: str, size: int = config.hidden_size) -> Norm:
        return scope.rms_norm(name, size, config.norm_eps, offset=1.0)

    def attention(index: int, scope: Weights, before: Norm) -> Attention:
        query_norm, key_norm = norm(scope, "q_norm", config.head_size), norm(scope, "k_norm", config.head_size)
        spec = attention_spec(config, scope, index, scale=config.score_scale, query_norm=query_norm, key_norm=key_norm)
        return self_attention(scope, spec, before, qkv_bias=bias, output_bias=bias)

    def layer(index: int, scope: Weights) -> DecoderLayer:
        return SandwichLayer(
            attention(index, scope / "self_attn", norm(scope, "input_layernorm")),
            gated_mlp(scope / "mlp", norm(scope, "pre_feedforward_layernorm")),
            kernels,
            attention_norm=norm(scope, "post_attention_layernorm"),
            mlp_norm=norm(scope, "post_feedforward_layernorm"),
        )

    tokens, head = model.vocabulary("embed_tokens")
    factor = embedding_factor(weights, config.hidden_size)
    return Decoder(
        embed=lambda batch: kernels.scale(tokens(batch.token_ids, batch.routing), factor),
        layers=model.layers("layers", layer),
        logits=head.after(norm(model, "norm"), soft_cap=config.logit_cap),
        rotary=weights.rotary,
    )
