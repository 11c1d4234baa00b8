"""Small random checkpoints of each family, written by transformers."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

VOCAB_SIZE = 331
SHAPE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 256}
GROUPED = SHAPE | {"intermediate_size": 136, "num_key_value_heads": 2}
WINDOWED = GROUPED | {"head_dim": 32, "sliding_window": 21}
MIXTURES = {
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | {"head_dim": 32, "num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64},
    "gpt_oss": WINDOWED | {"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2},
}
FAMILIES = MIXTURES | {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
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
# So that gpt-oss's clamps have something to cut, and its experts still do not drown attention.
GPT_OSS_FACTORS = {"gate_up_proj_bias": 8, "down_proj": 0.15}


def tiny_model(family, **overrides):
    """Every parameter is random, and large enough that a mistake in it would show. "gemma3" also sees images."""
    if family == "gemma3":
        text, vision = TOKENS | FAMILIES["gemma3_text"] | overrides, VISION | {"image_size": 28, "patch_size": 14}
        config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        model = transformers.Gemma3ForConditionalGeneration(config)
    else:
        config = transformers.AutoConfig.for_model(family, **TOKENS | FAMILIES[family] | overrides)
        model = transformers.AutoModelForCausalLM.from_config(config)
    generator, factors = torch.Generator().manual_seed(0), GPT_OSS_FACTORS if family == "gpt_oss" else {}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator) * factors.get(name.rpartition(".")[2], 1)
            if parameter.ndim >= 2:
                parameter.copy_(noise * 1.3 * min(parameter.shape[-2:]) ** -0.5)
            else:  # Gemma adds the 1 itself
                parameter.copy_(0.2 * noise + (name.endswith("weight") and not family.startswith("gemma3")))
            parameter.copy_(parameter.bfloat16().half().bfloat16())  # the same weights in every dtype
    return model.eval()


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
