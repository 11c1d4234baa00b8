"""Small random checkpoints of each family, written by transformers."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

VOCAB_SIZE = 331
SHAPE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 256}
GROUPED = SHAPE | {"intermediate_size": 136, "num_key_value_heads": 2}
WINDOWED = GROUPED | {"head_dim": 32, "sliding_window": 21}
HYBRID = GROUPED | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
# As the small Gemma 4s: the last layers read the keys of the first, and each has an input of its own.
GEMMA4 = WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "final_logit_softcapping": 30.0,
}
# The overrides that make it like the large ones.
GEMMA4_EXPERTS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 64,
}
MIXTURES = {
    "qwen3_5_moe_text": HYBRID
    | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "gpt_oss": WINDOWED | {"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2},
}
FAMILIES = MIXTURES | {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "qwen3_5_text": HYBRID,
    "gemma4_text": GEMMA4,
    "phi": SHAPE
    | {"intermediate_size": 136, "hidden_size": 160, "num_attention_heads": 2, "partial_rotary_factor": 0.4},
    "phi3": GROUPED | {"partial_rotary_factor": 0.75, "pad_token_id": 0},
    "mistral": WINDOWED,
    "gemma3_text": WINDOWED | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 40},
    "opt": SHAPE | {"ffn_dim": 136, "word_embed_proj_dim": 96},
    "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 3, "n_positions": 256},
}
TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 96}
SMOL_VISION = VISION | {"image_size": 32, "patch_size": 8}
# Those that also see images: the family of the text model, and the rest of the config.
MULTIMODAL = {
    "gemma3": (
        "gemma3_text",
        {"vision_config": VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4_text",
        {"vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64}},
    ),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_VISION}),
    "idefics3": ("llama", {"vision_config": SMOL_VISION, "pad_token_id": 0}),
    "smolvlm": ("llama", {"vision_config": SMOL_VISION, "pad_token_id": 0}),
}
# So that gpt-oss's clamps have something to cut, and its experts still do not drown attention.
GPT_OSS_FACTORS = {"gate_up_proj_bias": 8, "down_proj": 0.15}


def skip_without_an_oracle(family, overrides):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    if family.startswith("gemma3") or overrides.get("use_sliding_window"):
        pytest.importorskip("transformers", minversion="5")  # 4.51 gives windows to other layers


def tiny_model(family, **overrides):
    """Every parameter is random, and large enough that a mistake in it would show."""
    skip_without_an_oracle(family, overrides)
    if family in MULTIMODAL:
        text, entries = MULTIMODAL[family]
        text_config = {"model_type": text} | TOKENS | FAMILIES[text] | overrides
        config = transformers.AutoConfig.for_model(family, text_config=text_config, **copy.deepcopy(entries))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **TOKENS | FAMILIES[family] | overrides)
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator, factors = torch.Generator().manual_seed(0), GPT_OSS_FACTORS if family == "gpt_oss" else {}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator) * factors.get(name.rpartition(".")[2], 1)
            if name.endswith("conv1d.weight"):
                parameter.copy_(0.6 * noise)
            elif name.endswith("A_log"):  # some heads forget within a few tokens, and others hardly at all
                parameter.copy_(torch.linspace(-5, 0, len(noise)) + 0.2 * noise)
            elif parameter.ndim >= 2:
                parameter.copy_(
                    noise * 1.3 * (min(parameter.shape[-2:]) if len(parameter) > 1 else parameter.numel()) ** -0.5
                )
            else:
                parameter.copy_(0.2 * noise + _usual_value(family, name))
            parameter.copy_(parameter.bfloat16().half().bfloat16())  # the same weights in every dtype
        for index, scalar in enumerate(each for name, each in model.named_buffers() if name.endswith("layer_scalar")):
            scalar.fill_(0.75 + index / 8)
    return model.eval()


def _usual_value(family, name):
    if family.startswith(("gemma3", "qwen3_5")) and not name.endswith("linear_attn.norm.weight"):
        return 0  # these add the 1 themselves
    if family.startswith("gemma4") and name.endswith("q_norm.weight"):
        return 0.2  # nothing else scales its scores
    return name.endswith(("weight", "scale"))


def tiny_checkpoint(family, folder, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    return Path(folder)


def write_checkpoint(folder, config, tensors, **entries):
    """For tensors and entries of config.json that save_pretrained() would not write so."""
    Path(folder).mkdir(exist_ok=True)
    values = json.loads(config.to_json_string()) | entries
    Path(folder, "config.json").write_text(json.dumps(values))
    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, Path(folder, "model.safetensors"))
    return Path(folder)
