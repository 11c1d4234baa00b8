"""OPT and GPT-2, whose positions are learned."""

from tokenmill.config.entries import Entries
from tokenmill.config.families.common import (
    ACTIVATIONS,
    LAYERS,
    checkpoint_dtype,
    even_share,
)
from tokenmill.config.model import ModelConfig


def opt(config: Entries) -> ModelConfig:
    hidden_size = config.count("hidden_size", 768)
    heads = config.count("num_attention_heads", 12)
    layers = config.get("num_hidden_layers", LAYERS, 12)
    embedding_size = config.count("word_embed_proj_dim", hidden_size)
    norm_before = config.switch("do_layer_norm_before", True)
    bias = config.switch("enable_bias", True)
    return ModelConfig(
        family="opt",
        vocab_size=config.count("vocab_size", 50272),
        hidden_size=hidden_size,
        intermediate_size=config.count("ffn_dim", 3072),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=even_share(config, hidden_size, heads),
        context_length=config.count("max_position_embeddings", 2048),
        activation=config.get("activation_function", ACTIVATIONS, "relu"),
        norm_eps=1e-5,
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        checkpoint_dtype=checkpoint_dtype(config),
        windows=(None,) * layers,
        attention_bias=bias,
        mlp_bias=bias,
        embedding_size=None if embedding_size == hidden_size else embedding_size,
        norm_before=norm_before,
        final_norm=not config.switch("_remove_final_layer_norm", False) and norm_before,
        norm_affine=config.switch("layer_norm_elementwise_affine", True),
    )


def gpt2(config: Entries) -> ModelConfig:
    config.require_neutral("add_cross_attention", False)
    # transformers takes the common names as aliases of GPT-2's own.
    hidden_size = config.count("hidden_size", config.count("n_embd", 768))
    heads = config.count("num_attention_heads", config.count("n_head", 12))
    layers = config.get("num_hidden_layers", LAYERS, config.get("n_layer", LAYERS, 12))
    return ModelConfig(
        family="gpt2",
        vocab_size=config.count("vocab_size", 50257),
        hidden_size=hidden_size,
        intermediate_size=config.count("n_inner", 4 * hidden_size),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=even_share(config, hidden_size, heads),
        context_length=config.count("max_position_embeddings", config.count("n_positions", 1024)),
        activation=config.get("activation_function", ACTIVATIONS, "gelu_tanh"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        checkpoint_dtype=checkpoint_dtype(config),
        windows=(None,) * layers,
        scale_by_head_size=config.switch("scale_attn_weights", True),
        scale_by_layer=config.switch("scale_attn_by_inverse_layer_idx", False),
    )
