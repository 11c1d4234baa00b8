"""A model's shape, in one vocabulary for every family and every spelling of config.json."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tokenmill.config.pooler import Pooler
from tokenmill.config.quantisation_scheme import OnLoad, Quantisation

DTypeName = Literal["bfloat16", "float16", "float32"]
# "gelu" is the exact one, with erf; "gelu_tanh" is its approximation (gelu_new, gelu_pytorch_tanh, gelu_fast).
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
# gpt-oss's: g * sigmoid(1.702 * g) * (v + 1), where the gate g is at most CLAMP and the value v is within +-CLAMP.
ExpertActivation = Literal[Activation, "clamped_swiglu"]
CLAMP = 7.0
MAX_HEAD_SIZE, MAX_RECURRENT_HEAD_SIZE = 512, 128
MAX_EXPERTS, MAX_CHOSEN_EXPERTS = 512, 16


@dataclass(frozen=True)
class RotaryConfig:
    """Rotary position encoding, with transformers' defaults filled in."""

    size: int  # how many of a head's channels rotate; even
    theta: float
    scaling: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0
    trained_length: int = 0  # the context before scaling: dynamic, llama3, yarn and longrope
    low_freq_factor: float = 1.0  # llama3
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0  # yarn
    beta_slow: float = 1.0
    truncate: bool = True
    short_factors: tuple[float, ...] = ()  # longrope: each divides the frequency of one pair of channels
    long_factors: tuple[float, ...] = ()
    attention_factor: float = 1.0  # multiplies cosines and sines
    turning_share: float = 1.0  # proportional: only this share of the pairs, the fastest, turn at all
    # Where an image's tokens have three positions: how many pairs go by its time, its row and its column.
    mrope_section: tuple[int, ...] = ()
    mrope_interleaved: bool = False  # the pairs take the three in turn, and not in three runs
    of_window_layers: "RotaryConfig | None" = None  # where they rotate otherwise

    @property
    def switch_length(self) -> int | None:
        """Under LongRoPE, all tokens of a sequence that is longer than this have other frequencies."""
        return self.trained_length if self.scaling == "longrope" else None

    def stretches(self, length: int) -> bool:
        """Whether a prompt this long has frequencies of its own, and so keys that no other length can share."""
        return self.scaling == "dynamic" and length > self.trained_length


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    num_chosen: int  # by each token
    intermediate_size: int  # of each expert
    layers: tuple[int, ...]  # those that have experts in place of the MLP
    renormalised: bool = True  # the chosen experts' weights sum to 1
    shared_size: int = 0  # of the expert that every token takes
    beside_mlp: bool = False  # their layers keep the MLP too


@dataclass(frozen=True)
class Borrowed:
    """What builds a model from transformers' own layers."""

    config_json: str  # with the overrides applied
    remote_code: tuple[tuple[str, str, str], ...] = ()  # each a key of auto_map, a folder, and module.Class in that


@dataclass(frozen=True)
class RecurrentConfig:
    """Gated DeltaNet, as DeltaSpec defines it."""

    layers: tuple[int, ...]  # those that have it in place of attention
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    convolution_width: int
    state_dtype: DTypeName | None = None  # as the checkpoint asks


@dataclass(frozen=True)
class ModelConfig:
    family: str  # config.json's model_type, which names a module of tokenmill.models unless one of the last two is set
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    context_length: int  # the longest sequence that the model is made for, rotary scaling included
    activation: Activation
    norm_eps: float
    tie_word_embeddings: bool
    checkpoint_dtype: DTypeName
    windows: tuple[int | None, ...]  # for each layer: how many tokens a query sees, itself included; None is all
    rotary: RotaryConfig | None = None  # None: positions are learned, and context_length is a hard limit
    quantisation: Quantisation | None = None  # as the checkpoint is stored
    quantise_to: OnLoad | None = None  # what its ordinary matrices become while they load
    experts: ExpertsConfig | None = None
    recurrent: RecurrentConfig | None = None
    full_heads: tuple[int, int] | None = None  # num_kv_heads and head_size of the layers with no window, if others
    cache_owners: tuple[int, ...] = ()  # for each layer, the one whose keys it reads; empty where each has its own
    pooler: Pooler | None = None  # with it, the model gives vectors or scores and has no lm_head
    gated_mlp: bool = False
    gated_attention: bool = False  # Qwen3.5
    attention_bias: bool = False  # Llama, Qwen3; for OPT, enable_bias
    mlp_bias: bool = False  # Llama; for OPT, enable_bias
    qk_layernorm: bool = False  # Phi
    # Gemma 3
    score_scale: float | None = None  # of attention's scores, in the place of head_size^-0.5
    score_cap: float | None = None  # soft caps, as AttentionSpec defines them
    logit_cap: float | None = None
    fits_float16: bool = True  # whether its activations do
    # Gemma 4
    keys_as_values: bool = False  # in the layers with no window
    looks_ahead: bool = False  # in those with one, an image's tokens see each other
    widens_sharers: bool = False  # the MLP is twice as wide in a layer that reads another's keys
    layer_inputs: tuple[int, int] | None = None  # the rows of a second embedding, and its size for each layer
    # OPT
    embedding_size: int | None = None  # word_embed_proj_dim, where it differs from hidden_size
    norm_before: bool = True
    final_norm: bool = True
    norm_affine: bool = True
    # GPT-2
    scale_by_head_size: bool = True
    scale_by_layer: bool = False
    # From outside the package
    extras: dict[str, Any] = field(default_factory=dict, hash=False)  # a plug-in's own settings
    plugin: str | None = None  # its reference in the registry
    borrowed: Borrowed | None = None

    def heads_of(self, layer: int) -> tuple[int, int]:
        """Its num_kv_heads and head_size."""
        is_full = self.windows[layer] is None
        return self.full_heads if self.full_heads and is_full else (self.num_kv_heads, self.head_size)

    def of_layer(self, layer: int) -> "ModelConfig":
        """With the sizes that this layer has, where layers differ."""
        if not (self.full_heads or self.widens_sharers):
            return self
        num_kv_heads, head_size = self.heads_of(layer)
        inner = self.intermediate_size * (1 + (self.widens_sharers and self.projections_of(layer) == "q"))
        return replace(self, num_kv_heads=num_kv_heads, head_size=head_size, intermediate_size=inner)

    def projections_of(self, layer: int) -> Literal["qkv", "qk", "q"]:
        """As AttentionSpec defines them."""
        if self.cache_owners and self.cache_owners[layer] != layer:
            return "q"
        return "qk" if self.keys_as_values and self.windows[layer] is None else "qkv"

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrent is not None and layer in self.recurrent.layers
