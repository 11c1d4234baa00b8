"""What each family's config.json means. An absent entry has the default that transformers gives it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.model import Activation, DTypeName, ModelConfig
from tokenmill.config.rotary import read_rotary

_ACTIVATIONS = kinds.choice(
    *("silu", "gelu", "relu"),
    swish="silu",
    gelu_python="gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"),
)
_DTYPES = kinds.choice("bfloat16", "float16", "float32", float64="float32", half="float16", float="float32")
_LAYERS = kinds.integer(1, 4096)


@dataclass(frozen=True)
class Family:
    architecture: str  # the class that generates text, as config.json's "architectures" names it
    read: Callable[[Entries], ModelConfig]


def _llama(config: Entries) -> ModelConfig:
    model = _rotary_decoder(config, "llama", vocab_size=32000, intermediate_size=11008, max_positions=2048)
    config.require_neutral("rope_interleaved", False)
    if config.count("sliding_window", model.context_length) < model.context_length:
        config.require_neutral("sliding_window")
    config.require_neutral("layer_types", ["full_attention"] * model.num_layers)
    return dataclasses.replace(
        model, attention_bias=config.switch("attention_bias", False), mlp_bias=config.switch("mlp_bias", False)
    )


def _qwen2(config: Entries) -> ModelConfig:
    return _qwen(config, "qwen2", head_size=None)


def _qwen3(config: Entries) -> ModelConfig:
    model = _qwen(config, "qwen3", head_size=128)
    return dataclasses.replace(model, attention_bias=config.switch("attention_bias", False))


def _qwen(config: Entries, family: str, head_size: int | None) -> ModelConfig:
    model = _rotary_decoder(
        config,
        family,
        vocab_size=151936,
        intermediate_size=22016,
        max_positions=32768,
        kv_heads=32,
        head_size=head_size,
    )
    config.require_neutral("dual_chunk_attention_config", {})
    window = None
    if config.switch("use_sliding_window", False):  # then a null sliding_window means none, and an absent one 4096
        window = config.get("sliding_window", kinds.POSITIVE, None if "sliding_window" in config.values else 4096)
    first_sliding = config.get("max_window_layers", kinds.integer(0), 28)
    implied = [
        "sliding_attention" if window and i >= first_sliding else "full_attention" for i in range(model.num_layers)
    ]
    layer_types = config.get("layer_types", default=implied)
    if not isinstance(layer_types, list) or len(layer_types) != model.num_layers:
        raise config.error(f"layer_types must list one type for each of the {model.num_layers} layers")
    for layer_type in layer_types:
        if layer_type not in ("full_attention", "sliding_attention"):
            raise config.error(f"layer_types has {layer_type!r}, which is not supported")
        if layer_type == "sliding_attention" and window is None:
            raise config.error("layer_types has sliding_attention, which needs use_sliding_window and a sliding_window")
    return dataclasses.replace(model, windows=tuple(window if t == "sliding_attention" else None for t in layer_types))


def _phi(config: Entries) -> ModelConfig:
    model = _rotary_decoder(
        config,
        "phi",
        vocab_size=51200,
        intermediate_size=8192,
        max_positions=2048,
        hidden_size=2048,
        layers=24,
        activation="gelu_tanh",
        rotary_share=config.get("partial_rotary_factor", kinds.FRACTION, 0.5),
    )
    return dataclasses.replace(
        model, norm_eps=config.number("layer_norm_eps", 1e-5), qk_layernorm=config.switch("qk_layernorm", False)
    )


def _rotary_decoder(
    config: Entries,
    family: str,
    *,
    vocab_size: int,
    intermediate_size: int,
    max_positions: int,
    hidden_size: int = 4096,
    layers: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = None,
    activation: Activation = "silu",
    rotary_share: float | None = None,  # None: the family rotates whole heads
) -> ModelConfig:
    """The entries that Llama and its descendants spell alike. The keywords are the family's defaults."""
    hidden_size = config.count("hidden_size", hidden_size)
    heads = config.count("num_attention_heads", 32)
    layers = config.get("num_hidden_layers", _LAYERS, layers)
    head_size = config.count("head_dim", head_size or 0) or _even_share(config, hidden_size, heads)
    if rotary_share is None:
        config.require_neutral("partial_rotary_factor", 1)
    rotary, context_length = read_rotary(
        config, int(head_size * (rotary_share or 1)), config.count("max_position_embeddings", max_positions)
    )
    if kv_heads is None or "num_key_value_heads" in config.values:  # null means one for each query head
        kv_heads = config.count("num_key_value_heads", heads)
    return ModelConfig(
        family=family,
        vocab_size=config.count("vocab_size", vocab_size),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size", intermediate_size),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        context_length=context_length,
        activation=config.get("hidden_act", _ACTIVATIONS, activation),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        tie_word_embeddings=config.switch("tie_word_embeddings", False),
        checkpoint_dtype=_dtype(config),
        windows=(None,) * layers,
        rotary=rotary,
    )


def _opt(config: Entries) -> ModelConfig:
    hidden_size = config.count("hidden_size", 768)
    heads = config.count("num_attention_heads", 12)
    layers = config.get("num_hidden_layers", _LAYERS, 12)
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
        head_size=_even_share(config, hidden_size, heads),
        context_length=config.count("max_position_embeddings", 2048),
        activation=config.get("activation_function", _ACTIVATIONS, "relu"),
        norm_eps=1e-5,
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        checkpoint_dtype=_dtype(config),
        windows=(None,) * layers,
        attention_bias=bias,
        mlp_bias=bias,
        embedding_size=None if embedding_size == hidden_size else embedding_size,
        norm_before=norm_before,
        final_norm=not config.switch("_remove_final_layer_norm", False) and norm_before,
        norm_affine=config.switch("layer_norm_elementwise_affine", True),
    )


def _gpt2(config: Entries) -> ModelConfig:
    config.require_neutral("add_cross_attention", False)
    # transformers takes the common names as aliases of GPT-2's own.
    hidden_size = config.count("hidden_size", config.count("n_embd", 768))
    heads = config.count("num_attention_heads", config.count("n_head", 12))
    layers = config.get("num_hidden_layers", _LAYERS, config.get("n_layer", _LAYERS, 12))
    return ModelConfig(
        family="gpt2",
        vocab_size=config.count("vocab_size", 50257),
        hidden_size=hidden_size,
        intermediate_size=config.count("n_inner", 4 * hidden_size),
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_size=_even_share(config, hidden_size, heads),
        context_length=config.count("max_position_embeddings", config.count("n_positions", 1024)),
        activation=config.get("activation_function", _ACTIVATIONS, "gelu_tanh"),
        norm_eps=config.number("layer_norm_epsilon", 1e-5),
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        checkpoint_dtype=_dtype(config),
        windows=(None,) * layers,
        scale_by_head_size=config.switch("scale_attn_weights", True),
        scale_by_layer=config.switch("scale_attn_by_inverse_layer_idx", False),
    )


def _even_share(config: Entries, hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise config.error(f"the hidden size {hidden_size} is not a multiple of the {heads} attention heads")
    return hidden_size // heads


def _dtype(config: Entries) -> DTypeName:
    name: DTypeName = config.get("dtype", _DTYPES, "float32")
    return name


FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2),
    "qwen3": Family("Qwen3ForCausalLM", _qwen3),
    "phi": Family("PhiForCausalLM", _phi),
    "opt": Family("OPTForCausalLM", _opt),
    "gpt2": Family("GPT2LMHeadModel", _gpt2),
}
