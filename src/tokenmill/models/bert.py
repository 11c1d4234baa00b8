"""BERT and RoBERTa: learned positions and token types, attention in both directions, and a norm after each block."""

from dataclasses import replace

import torch

from tokenmill.config.model import ModelConfig
from tokenmill.kernels.operands import Matrix, Norm
from tokenmill.layers.blocks import Attention, DecoderLayer, Mlp, PostNormLayer
from tokenmill.layers.decoder import Decoder
from tokenmill.layers.linear import Embedding
from tokenmill.models.common import attention_spec
from tokenmill.models.loader import Weights

UNUSED = ("embeddings.position_ids", "embeddings.token_type_ids")


def build(config: ModelConfig, weights: Weights) -> Decoder:
    model, kernels = weights.below_optional("bert").below_optional("roberta"), weights.kernels
    hidden, inner = config.hidden_size, weights.inner

    def layer(index: int, scope: Weights) -> DecoderLayer:
        own = scope / "attention"
        attention = Attention(
            kernels,
            (own / "self").linear({"query": scope.queries, "key": scope.keys, "value": scope.keys}, hidden, bias=True),
            replace(attention_spec(config, own / "self", index), causal=False),
            own.linear({"output.dense": hidden}, scope.queries, bias=True),
        )
        mlp = Mlp(
            scope.linear({"intermediate.dense": inner}, hidden, bias=True, activation=config.activation),
            scope.linear({"output.dense": hidden}, inner, bias=True),
        )
        return PostNormLayer(attention, mlp, kernels, _layer_norm(own / "output"), _layer_norm(scope / "output"))

    embeddings = model / "embeddings"
    tokens, states = embeddings.vocabulary("word_embeddings")
    places, norm = _places(embeddings), _layer_norm(embeddings)
    return Decoder(
        embed=lambda batch: kernels.normalize(kernels.add(tokens(batch.token_ids), places(batch.positions)), norm),
        layers=(model / "encoder").layers("layer", layer),
        logits=states,
    )


def _places(scope: Weights) -> Embedding:
    """One table for two: row `type * num_positions + position` is the sum of that type's and that position's."""
    pooler, size = scope.config.pooler, scope.config.hidden_size
    assert pooler is not None and pooler.encoder is not None
    tables = {"position": pooler.encoder.num_positions, "token_type": pooler.encoder.num_token_types}

    def pack() -> Matrix:
        positions, types = (
            scope.read(f"{name}_embeddings.weight", rows, size).float() for name, rows in tables.items()
        )
        return scope.kernels.pack(torch.cat([positions + row for row in types[:2]]))

    return Embedding(scope.kernels, scope.checkpoint.derive(pack, mixes=True))


def _layer_norm(scope: Weights) -> Norm:
    config, name = scope.config, f"{scope.prefix}LayerNorm"
    if f"{name}.gamma" not in scope.checkpoint.names:  # TensorFlow's names, which the first checkpoints kept
        return scope.layer_norm("LayerNorm", config.hidden_size, config.norm_eps)
    gain, bias = (scope.vector(f"LayerNorm.{part}", config.hidden_size) for part in ("gamma", "beta"))
    return Norm(gain, config.norm_eps, bias, centered=True)
