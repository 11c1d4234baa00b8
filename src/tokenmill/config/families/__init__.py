"""What each family's config.json means. An absent entry has the default that transformers gives it."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenmill.config.entries import Entries
from tokenmill.config.families import gemma, gpt_oss, learned, llama, mistral, phi, qwen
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
    "gemma3": Family("Gemma3ForConditionalGeneration", gemma.gemma3),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma.gemma3_text),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.gpt_oss),
    "phi": Family("PhiForCausalLM", phi.phi),
    "phi3": Family("Phi3ForCausalLM", phi.phi3),
    "opt": Family("OPTForCausalLM", learned.opt),
    "gpt2": Family("GPT2LMHeadModel", learned.gpt2),
}
