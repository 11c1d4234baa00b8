"""Small random checkpoints of each family, written by transformers."""

from pathlib import Path

import torch
import transformers

VOCAB_SIZE = 331
SHAPE = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 256}
GROUPED = SHAPE | {"intermediate_size": 136, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 32},
    "phi": SHAPE
    | {"intermediate_size": 136, "hidden_size": 160, "num_attention_heads": 2, "partial_rotary_factor": 0.4},
    "opt": SHAPE | {"ffn_dim": 136, "word_embed_proj_dim": 96},
    "gpt2": {"n_embd": 96, "n_layer": 2, "n_head": 3, "n_positions": 256},
}


def tiny_model(family, **overrides):
    """Every parameter is random, and large enough that a mistake in it would show."""
    settings = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2} | FAMILIES[family] | overrides
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 2:
                parameter.copy_(noise * 1.3 * min(parameter.shape) ** -0.5)
            else:
                parameter.copy_(0.2 * noise + name.endswith("weight"))
            parameter.copy_(parameter.bfloat16().half().bfloat16())  # the same weights in every dtype
    return model.eval()


def tiny_checkpoint(family, folder, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    return Path(folder)
