"""What each family's config.json means. An absent entry has the default that transformers gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenmill.config.entries import Entries
from tokenmill.config.families import gemma, gemma4, gpt_oss, learned, llama, mistral, phi, qwen, qwen3_5
from tokenmill.config.families.common import text_model
from tokenmill.config.model import ModelConfig


@dataclass(frozen=True)
class Family:
    architecture: str  # the class that generates text, as config.json's "architectures" names it
    read: Callable[[Entries], ModelConfig]


FAMILIES = {
    "llama": Family("LlamaForCausalLM", llama.llama),
    "mistral": Family("MistralForCausalLM", mistral.mistral),
    "mixtral": Family("MixtralForCausalLM", mistral.mixtral),
    "qwen2": Family("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": Family("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.qwen3_5_text),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.qwen3_5_moe_text),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3_text),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.gemma4_text),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss),
    "phi": Family("PhiForCausalLM", phi.phi),
    "phi3": Family("Phi3ForCausalLM", phi.phi3),
    "opt": Family("OPTForCausalLM", learned.opt),
    "gpt2": Family("GPT2LMHeadModel", learned.gpt2),
}
# Checkpoints that also see images: how their classes' names begin, and the type of their text_config.
_MULTIMODAL = {
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
    "gemma3": ("Gemma3", "gemma3_text"),
    "gemma4": ("Gemma4", "gemma4_text"),
    "idefics3": ("Idefics3", "llama"),
    "smolvlm": ("SmolVLM", "llama"),
}
FAMILIES |= {
    name: Family(f"{stem}ForConditionalGeneration", partial(text_model, FAMILIES[text].read, text))
    for name, (stem, text) in _MULTIMODAL.items()
}
