"""IBM's Granite as a family from outside the package: Llama with four multipliers.

python examples/granite_family.py ibm-granite/granite-3.3-2b-instruct
"""

import sys
from dataclasses import dataclass, replace

from torch import Tensor

from tokenmill import LLM, ModelRegistry
from tokenmill.models.toolkit import (
    Batch,
    Decoder,
    DecoderLayer,
    Entries,
    KVCache,
    ModelConfig,
    Weights,
    attention_spec,
    gated_mlp,
    rotary_decoder,
    self_attention,
)

USES_ONLY_KERNELS = True  # no operation of torch's runs in a step, so a CPU may record it
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def read(config: Entries) -> ModelConfig:
    return replace(
        rotary_decoder(config, "granite", vocab_size=32000, intermediate_size=11008, max_positions=2048),
        attention_bias=config.switch("attention_bias", False),
        mlp_bias=config.switch("mlp_bias", False),
        extras={name: config.number(name, 1.0) for name in MULTIPLIERS},
    )


@dataclass(frozen=True)
class ScaledLayer(DecoderLayer):
    """Each block's result is scaled before it joins the residual stream."""

    factor: float

    def __call__(self, hidden: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        kernels = self.attention.kernels
        hidden = kernels.add(hidden, kernels.scale(self.attention(hidden, cache, batch, add_to=None), self.factor))
        return kernels.add(hidden, kernels.scale(self.mlp(hidden, batch, add_to=None), self.factor))


def build(config: ModelConfig, weights: Weights) -> Decoder:
    model, kernels, bias = weights / "model", weights.kernels, config.attention_bias
    embedding_factor, score_scale, residual_factor, logit_divisor = (config.extras[name] for name in MULTIPLIERS)
    hidden, eps = config.hidden_size, config.norm_eps

    def layer(index: int, scope: Weights) -> DecoderLayer:
        spec = attention_spec(config, scope / "self_attn", index, scale=score_scale)
        first, second = (scope.rms_norm(f"{name}_layernorm", hidden, eps) for name in ("input", "post_attention"))
        return ScaledLayer(
            self_attention(scope / "self_attn", spec, first, qkv_bias=bias, output_bias=bias),
            gated_mlp(scope / "mlp", second, bias=config.mlp_bias),
            residual_factor,
        )

    tokens, head = model.vocabulary("embed_tokens")
    head = head.after(model.rms_norm("norm", hidden, eps))
    return Decoder(
        embed=lambda batch: kernels.scale(tokens(batch.token_ids, batch.routing), embedding_factor),
        layers=model.layers("layers", layer),
        logits=lambda states, routing: kernels.scale(head(states, routing), 1 / logit_divisor),
        rotary=weights.rotary,
    )


if __name__ == "__main__":
    ModelRegistry.register_model("GraniteForCausalLM", "granite_family")
    (output,) = LLM(sys.argv[1]).generate("The capital of France is")
    print(output.outputs[0].text)
