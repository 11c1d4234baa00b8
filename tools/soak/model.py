"""A small random model with a tokenizer and a chat template, and random adapters for any model. Nothing is fetched."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import FAMILIES, VOCAB_SIZE, tiny_checkpoint
from tests.multi_token import WithHead
from tests.text.vocabularies import byte_level, write_json
from tools.soak.questions import CONTEXT

# Each replaces that size in the families that have it, so that a GPU picks the kernels that it would for a real model.
SIZES = {
    "hidden_size": 256,
    "word_embed_proj_dim": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
    "global_head_dim": 128,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": CONTEXT,
    "n_positions": CONTEXT,
}
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<tool_call></tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or () %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking %}<think>{% endif %}{% endif %}"""
TARGETS = re.compile(r"(?!.*expert).*\.(q_proj|qkv_proj|o_proj|down_proj|in_proj_qkv|out_proj|fc1|c_attn)")


def write_model(family: str, folder: Path, sizes: dict[str, float] = SIZES, *, with_head: bool = False) -> Path:
    transformers.logging.disable_progress_bar()
    sizes = {name: size for name, size in sizes.items() if name in FAMILIES[family]}
    if family.startswith("gemma"):  # tied, its scaled embeddings make it repeat a token whatever the cache holds
        sizes["tie_word_embeddings"] = False
    if with_head:
        WithHead(family, folder, often_right=True, **sizes)
    else:
        tiny_checkpoint(family, folder, **sizes)
    tokenizer = byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], VOCAB_SIZE - len(TAGS))
    tokenizer.add_tokens(TAGS)
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", eos_token="<|im_end|>")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_retrained(model: Path, folder: Path) -> Path:
    """A model of `write_model` with other weights."""
    shutil.copytree(model, folder)
    tensors = load_file(model / "model.safetensors")
    save_file({name: each.flip(0) for name, each in tensors.items()}, folder / "model.safetensors")
    return folder


def write_adapters(model: str, parent: Path, count: int) -> dict[str, Path]:
    """Their folders by name. They differ in rank and in targets, so a slot must be cleared of the one before."""
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    layers = [(name, layer) for name, layer in outline.named_modules() if TARGETS.fullmatch(name)]
    folders = {f"adapter-{number}": parent / f"adapter-{number}" for number in range(count)}
    for number, folder in enumerate(folders.values()):
        generator, rank, tensors = torch.Generator().manual_seed(number), 2 << number % 3, {}
        targets = layers[:: 1 + number % 2]
        for name, layer in targets:
            rows, columns = layer.weight.shape if isinstance(layer, torch.nn.Linear) else layer.weight.T.shape
            for factor, shape in (("A", (rank, columns)), ("B", (rows, rank))):
                noise = torch.randn(shape, generator=generator)
                tensors[f"base_model.model.{name}.lora_{factor}.weight"] = noise * 0.5 * shape[1] ** -0.5
        folder.mkdir()
        save_file(tensors, folder / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [name for name, _ in targets]}
        (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folders
