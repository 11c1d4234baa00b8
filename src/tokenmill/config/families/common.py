"""The entries that several families spell alike."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.model import (
    MAX_CHOSEN_EXPERTS,
    MAX_EXPERTS,
    Activation,
    DTypeName,
    ExpertsConfig,
    ModelConfig,
)
from tokenmill.config.rotary import flatten_rotary, read_rotary

ACTIVATIONS = kinds.choice(
    *("silu", "gelu", "relu"),
    swish="silu",
    gelu_python="gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate"), "gelu_tanh"),
)
_DTYPES = kinds.choice("bfloat16", "float16", "float32", float64="float32", half="float16", float="float32")
MAX_LAYERS = 4096
LAYERS = kinds.integer(1, MAX_LAYERS)
GEMMA_POSITIONS = 131072
_LAYER_TYPES = ("full_attention", "sliding_attention")


def rotary_decoder(
    config: Entries,
    family: str,
    *,
    vocab_size: int,
    intermediate_size: int,
    max_positions: int,
    hidden_size: int = 4096,
    layers: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_size: int | None = None,
    activation: Activation = "silu",
    activation_key: str = "hidden_act",
    norm_eps: float = 1e-6,
    theta: float = 10000.0,
    rotary_share: float | None = None,  # None: the family rotates whole heads
) -> ModelConfig:
    """The entries that Llama and its descendants spell alike. The keywords are the family's defaults."""
    hidden_size = config.count("hidden_size", hidden_size)
    heads = config.count("num_attention_heads", heads)
    layers = config.get("num_hidden_layers", LAYERS, layers)
    head_size = config.count("head_dim", head_size or 0) or even_share(config, hidden_size, heads)
    if rotary_share is None:
        config.require_neutral("partial_rotary_factor", 1)
    rotary, context_length = read_rotary(
        config, int(head_size * (rotary_share or 1)), config.count("max_position_embeddings", max_positions), theta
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
        activation=config.get(activation_key, ACTIVATIONS, activation),
        norm_eps=config.number("rms_norm_eps", norm_eps),
        tie_word_embeddings=config.switch("tie_word_embeddings", False),
        checkpoint_dtype=checkpoint_dtype(config),
        windows=(None,) * layers,
        rotary=rotary,
        gated_mlp=True,
    )


def gemma_decoder(config: Entries, family: str, *, vocab_size: int, layers: int, theta: float = 10000.0) -> ModelConfig:
    """The entries and defaults that every Gemma has."""
    model = rotary_decoder(
        config,
        family,
        vocab_size=vocab_size,
        intermediate_size=9216,
        max_positions=GEMMA_POSITIONS,
        hidden_size=2304,
        layers=layers,
        heads=8,
        kv_heads=4,
        head_size=256,
        activation="gelu_tanh",
        activation_key="hidden_activation",
        theta=theta,
    )
    return replace(
        model,
        tie_word_embeddings=config.switch("tie_word_embeddings", True),
        attention_bias=config.switch("attention_bias", False),
        logit_cap=config.get("final_logit_softcapping", kinds.POSITIVE_NUMBER),
    )


def text_model(read: Callable[[Entries], ModelConfig], model_type: str, config: Entries) -> ModelConfig:
    """Of a checkpoint that also sees images. `read` gets its text_config, which must be of `model_type`."""
    if (values := config.get("text_config", kinds.MAPPING)) is None:
        raise config.error("text_config is missing")
    text = Entries(flatten_rotary(values), f"the text_config of {config.origin}", config.remedy)
    text.require_neutral("model_type", model_type)
    model = read(text)
    if "per_layer_config" not in text.keys_read:
        text.require_neutral("per_layer_config", {})
    return replace(
        model,
        tie_word_embeddings=config.switch("tie_word_embeddings", model.tie_word_embeddings),
        checkpoint_dtype=checkpoint_dtype(config, model.checkpoint_dtype),
    )


def layer_choices(config: Entries, layer_type: str, implied: Sequence[bool]) -> list[bool]:
    """Which layers are of this type, and not full_attention. `implied` stands in for an absent layer_types."""
    layer_types = config.get("layer_types", default=[layer_type if each else "full_attention" for each in implied])
    if not isinstance(layer_types, list) or len(layer_types) != len(implied):
        raise config.error(f"layer_types must list one type for each of the {len(implied)} layers")
    for each in layer_types:
        if each not in (layer_type, "full_attention"):
            raise config.error(f"layer_types has {each!r}, which is not supported")
    return [each == layer_type for each in layer_types]


def window_size(config: Entries, default: int | None) -> int | None:
    """A null sliding_window means none, and only an absent one has the default."""
    size: int | None = config.get(
        "sliding_window", kinds.POSITIVE, None if "sliding_window" in config.values else default
    )
    return size


def layer_windows(config: Entries, window: int | None, implied: Sequence[bool]) -> tuple[int | None, ...]:
    """`implied` says which layers have the window where layer_types does not."""
    slides = layer_choices(config, "sliding_attention", implied)
    if any(slides) and window is None:
        raise config.error("layer_types has sliding_attention, which needs a sliding_window that is in use")
    return tuple(window if each else None for each in slides)


def uniform_windows(config: Entries, window: int | None, num_layers: int) -> tuple[int | None, ...]:
    """For a family whose layers are all alike, whatever layer_types may say."""
    config.require_neutral("layer_types", [_LAYER_TYPES[window is not None]] * num_layers)
    return (window,) * num_layers


def read_experts(
    config: Entries,
    *,
    count: int,
    num_chosen: int,
    size: int,
    layers: Iterable[int],
    renormalised: bool = True,
    chosen_key: str = "num_experts_per_tok",
) -> ExpertsConfig:
    """`count` and `num_chosen` are the family's defaults."""
    counts = kinds.integer(1, MAX_EXPERTS)
    count = config.get("num_local_experts", counts, count)
    count = config.get("num_experts", counts, count)
    num_chosen = config.get(chosen_key, kinds.integer(1, MAX_CHOSEN_EXPERTS), num_chosen)
    if num_chosen > count:
        raise config.error(f"{chosen_key} ({num_chosen}) is more than the {count} experts")
    return ExpertsConfig(count, num_chosen, size, tuple(layers), renormalised)


def even_share(config: Entries, hidden_size: int, heads: int) -> int:
    if hidden_size % heads:
        raise config.error(f"the hidden size {hidden_size} is not a multiple of the {heads} attention heads")
    return hidden_size // heads


def checkpoint_dtype(config: Entries, default: DTypeName = "float32") -> DTypeName:
    name: DTypeName = config.get("dtype", _DTYPES, default)
    return name
