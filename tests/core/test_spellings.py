"""The several ways in which checkpoints of one family name and stack their tensors."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.checkpoints import tiny_checkpoint, tiny_model, write_checkpoint
from tests.config.folders import refused
from tests.core.oracle import errors_against, random_prompts
from tokenmill import SamplingParams
from tokenmill.errors import ModelError
from tokenmill.lora.request import LoRARequest

SCORED = SamplingParams(max_tokens=3, ignore_eos=True, seed=0, logprobs=2, prompt_logprobs=2)


def assert_matches(llm, model, **options):
    assert errors_against(model, llm.generate(random_prompts([30]), SCORED, use_tqdm=False, **options)).max() < 1e-3


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "qwen3_5_moe"])
def test_experts_in_the_tensors_of_transformers_5(make_llm, tmp_path, family):
    """save_pretrained() gives each expert its modules again, which the tests of accuracy therefore load."""
    pytest.importorskip("transformers", minversion="5")
    model = tiny_model(family)
    tensors = model.state_dict()
    name = next(name for name in tensors if name.endswith("layers.1.mlp.experts.down_proj"))
    assert_matches(make_llm(write_checkpoint(tmp_path / "whole", model.config, tensors)), model)
    with refused("experts.down_proj.* has the shape", ModelError):
        make_llm(write_checkpoint(tmp_path / "short", model.config, tensors | {name: tensors[name][1:]}))


@pytest.mark.parametrize(
    "prefixes",
    [{}, {"model.language_model": "language_model.model", "lm_head": "language_model.lm_head", "model.": ""}],
    ids=["newer", "older"],
)
def test_the_text_model_of_a_multimodal_gemma(make_llm, tmp_path, prefixes):
    def respelt(name):
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    model = tiny_model("gemma3")
    tensors = {respelt(name): tensor for name, tensor in model.state_dict().items()}
    assert_matches(make_llm(write_checkpoint(tmp_path / "whole", model.config, tensors)), model)
    tensors[respelt("model.language_model.layers.2.input_layernorm.weight")] = model.lm_head.weight.data[0]
    with refused("no place for", ModelError):
        make_llm(write_checkpoint(tmp_path / "longer", model.config, tensors))


@pytest.mark.parametrize(
    ("family", "unused", "left_over"),
    [
        ("qwen3_5", ["mtp.fc.weight"], "model.language_model.layers.0.self_attn.k_proj.weight"),
        (
            "gemma4",
            ["model.audio_tower.output_proj.bias", "model.language_model.layers.3.self_attn.k_proj.weight"],
            "model.language_model.layers.4.self_attn.k_proj.weight",
        ),
        ("idefics3", [], "model.text_model.layers.2.input_layernorm.weight"),
    ],
)
def test_text_models_as_they_are_published(make_llm, tmp_path, family, unused, left_over):
    model = tiny_model(family)
    tensors = model.state_dict() | dict.fromkeys(unused, torch.ones(3))
    assert_matches(make_llm(write_checkpoint(tmp_path / "whole", model.config, tensors)), model)
    with refused("no place for", ModelError):
        make_llm(write_checkpoint(tmp_path / "longer", model.config, tensors | {left_over: torch.ones(3)}))


def test_an_adapter_may_have_factors_for_keys_that_are_shared(make_llm, tmp_path):
    """The first transformers to have Gemma 4 built those projections, and never ran them."""
    base, adapter = tiny_checkpoint("gemma4", tmp_path / "base"), tmp_path / "adapter"
    tuned = write_adapter(base, adapter, target_modules=r".*language_model.*\.[qk]_proj")
    factors = load_file(adapter / "adapter_model.safetensors")
    factors |= {
        name.replace("layers.0", "layers.2"): each.clone() for name, each in factors.items() if "0.self_attn.k" in name
    }
    save_file(factors, adapter / "adapter_model.safetensors")
    assert_matches(make_llm(adapter), tuned)
    assert_matches(make_llm(base, enable_lora=True), tuned, lora_request=LoRARequest("a", 1, str(adapter)))


def test_an_adapter_of_a_multimodal_gemma_as_the_model(make_llm, tmp_path, log_lines):
    base, targets = tiny_checkpoint("gemma3", tmp_path / "base"), ["q_proj", "down_proj", "embed_tokens"]
    tuned = write_adapter(base, tmp_path / "adapter", target_modules=targets, modules_to_save=["lm_head"])
    assert_matches(make_llm(tmp_path / "adapter"), tuned)
    assert any("are for images" in line for line in log_lines)
