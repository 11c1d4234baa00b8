"""Qwen3.5, dense or with experts."""

from dataclasses import replace

from tokenmill.config import kinds
from tokenmill.config.entries import Entries
from tokenmill.config.families.common import layer_choices, read_experts, rotary_decoder
from tokenmill.config.model import MAX_RECURRENT_HEAD_SIZE, ModelConfig, RecurrentConfig
from tokenmill.config.rotary import FIXED_SCALINGS

_SECTIONS = kinds.Kind("a list of three counts", lambda values: _three(*map(kinds.integer(0).normalise, values)))
_STATE_DTYPES = kinds.choice("float32", "bfloat16", "float16")


def qwen3_5_text(config: Entries) -> ModelConfig:
    return _hybrid(config, hidden_size=4096, layers=32, kv_heads=4)


def qwen3_5_moe_text(config: Entries) -> ModelConfig:
    model = _hybrid(config, hidden_size=2048, layers=40, kv_heads=2)
    config.require_neutral("mlp_only_layers", [])
    config.require_neutral("decoder_sparse_step", 1)
    config.require_neutral("norm_topk_prob", True)
    size = config.count("moe_intermediate_size", 512)
    experts = read_experts(config, count=256, num_chosen=8, size=size, layers=range(model.num_layers))
    return replace(model, experts=replace(experts, shared_size=config.count("shared_expert_intermediate_size", 512)))


def _hybrid(config: Entries, *, hidden_size: int, layers: int, kv_heads: int) -> ModelConfig:
    config.require_neutral("attn_output_gate", True)
    config.require_neutral("output_gate_type", "swish", "silu")
    config.require_neutral("hidden_act", "silu", "swish")  # the convolution's too
    scaling = config.get("rope_scaling", kinds.MAPPING, {})
    of_images = Entries(scaling, f"the rotary scaling of {config.origin}", config.remedy)
    of_images.require_neutral("mrope_interleaved", True)
    sections = of_images.get("mrope_section", _SECTIONS, (11, 11, 10))
    of_text = {key: value for key, value in scaling.items() if key not in of_images.keys_read}
    model = rotary_decoder(
        config.with_values({**config.values, "rope_scaling": of_text}),
        "qwen3_5_text",
        vocab_size=248320,
        intermediate_size=12288,
        max_positions=32768,
        hidden_size=hidden_size,
        layers=layers,
        heads=16,
        kv_heads=kv_heads,
        head_size=256,
        rotary_share=config.get("partial_rotary_factor", kinds.FRACTION, 0.25),
    )
    assert model.rotary is not None
    if model.rotary.scaling not in FIXED_SCALINGS:
        raise config.error(f"{model.rotary.scaling} rotary scaling is not supported for Qwen3.5")
    return replace(
        model,
        rotary=replace(model.rotary, mrope_section=sections, mrope_interleaved=True),
        recurrent=_recurrent(config, model.num_layers),
        gated_attention=True,
        attention_bias=config.switch("attention_bias", False),
    )


def _recurrent(config: Entries, num_layers: int) -> RecurrentConfig | None:
    period, head_sizes = config.count("full_attention_interval", 4), kinds.integer(1, MAX_RECURRENT_HEAD_SIZE)
    chosen = layer_choices(config, "linear_attention", [(layer + 1) % period != 0 for layer in range(num_layers)])
    if all(chosen):
        raise config.error("layer_types has no full_attention, which at least one layer must be")
    key_heads, value_heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise config.error(
            f"linear_num_value_heads ({value_heads}) is not a multiple of linear_num_key_heads ({key_heads})"
        )
    recurrent = RecurrentConfig(
        layers=tuple(layer for layer in range(num_layers) if chosen[layer]),
        num_key_heads=key_heads,
        num_value_heads=value_heads,
        key_size=config.get("linear_key_head_dim", head_sizes, 128),
        value_size=config.get("linear_value_head_dim", head_sizes, 128),
        convolution_width=config.get("linear_conv_kernel_dim", kinds.integer(2, 4), 4),
        state_dtype=config.get("mamba_ssm_dtype", _STATE_DTYPES),
    )
    return recurrent if recurrent.layers else None


def _three(time: int, rows: int, columns: int) -> tuple[int, int, int]:
    return time, rows, columns
