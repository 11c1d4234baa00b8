"""`model=` names an adapter. The oracle is the unmerged forward pass of the PEFT model that saved it."""

import copy
import functools
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from tests.adapters import trained_model, write_adapter
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint
from tests.config.folders import refused
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tokenmill import SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.weights.checkpoint import open_checkpoint
from tokenmill.weights.quantised.stacking import dense

BASES = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "phi": ("phi", {}),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
}
GROWN = VOCAB_SIZE + 5
BOTH_ENDS = ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"1.self_attn.q_proj": 2, "q_proj": 7}, "alpha_pattern": {r"^model\.layers\.0\..*": 3}}
ADAPTERS = {
    "plain": ("llama", {}),
    "rslora-patterns": ("llama", {"use_rslora": True, **PATTERNS}),
    "dora-everywhere": ("llama", {"use_dora": True, "target_modules": ["k_proj", "up_proj", *BOTH_ENDS]}),
    "saved-modules": ("llama", {"modules_to_save": [*BOTH_ENDS, "input_layernorm"], "vocab_size": GROWN}),
    "grown-bin": ("llama", {"vocab_size": GROWN, "safe_serialization": False}),
    "token-rows": ("llama", {"trainable_token_indices": {"embed_tokens": [7, 5], "lm_head": [9]}}),
    "tied-table": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-grown-head": ("tied", {"target_modules": ["lm_head"], "vocab_size": GROWN}),
    "tied-grown-table": ("tied", {"target_modules": ["embed_tokens"], "vocab_size": GROWN}),
    "tied-saved-table": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": ("tied", {"modules_to_save": ["lm_head"], "vocab_size": GROWN}),
    "tied-kept": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-kept-saved": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied-token-rows": ("tied", {"trainable_token_indices": [5, GROWN - 1], "vocab_size": GROWN}),
    "phi-biases": ("phi", {"bias": "all", "lora_bias": True, "target_modules": ["fc1", "dense", "lm_head"]}),
    "phi-dora-grown": ("phi", {"use_dora": True, "bias": "lora_only", "vocab_size": GROWN}),
    "gpt2-dora": ("gpt2", {"use_dora": True, "target_modules": ["c_attn", "c_proj", "wte", "wpe"]}),
    "gpt2-saved": ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_fc", "ln_f"], "bias": "all"}),
    "opt": ("opt", {"target_modules": ["q_proj", "out_proj", "fc2", *BOTH_ENDS]}),
    "opt-350m": ("opt-350m", {}),
}


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    @functools.cache
    def base(name):
        family, overrides = BASES[name]
        return tiny_checkpoint(family, tmp_path_factory.mktemp(name), **overrides)

    return base


def assert_matches(llm, oracle, tolerance=1e-3):
    vocab_size = oracle.config.vocab_size
    prompt = [*random_prompts([20], vocab_size)[0]["prompt_token_ids"], 5, 7, vocab_size - 1]
    params = SamplingParams(max_tokens=3, ignore_eos=True, seed=0, logprobs=20, prompt_logprobs=20)
    outputs = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    assert errors_against(oracle, outputs).max() < tolerance


def rewrite(path, edit):
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(edit(tensors), path)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_matches_peft(make_llm, bases, tmp_path, log_lines, case):
    base, settings = ADAPTERS[case]
    oracle = write_adapter(bases(base), tmp_path, **settings)
    assert_matches(make_llm(tmp_path), oracle)
    (line,) = (line for line in log_lines if "adapter" in line.replace(str(tmp_path), ""))
    assert line.startswith(f"Merged the adapter {tmp_path} (") and line.endswith(f"into {bases(base)}.")
    assert not any("ties lm_head" in line for line in log_lines)


def dequantised_copy(base, folder):
    config = transformers.AutoConfig.from_pretrained(base)
    vars(config).pop("quantization_config", None)  # some formats keep it in a file of its own
    model = transformers.AutoModelForCausalLM.from_config(config).float().requires_grad_(False)
    with open_checkpoint(resolve(EngineArgs(base, skip_tokenizer_init=True)), torch.device("cpu")) as checkpoint:
        for name, parameter in model.named_parameters():
            if name.endswith("proj.weight"):
                parameter.copy_(dense(checkpoint.read_matrix(name.removesuffix(".weight"), *parameter.shape)))
            else:
                parameter.copy_(checkpoint.read(name, parameter.shape))
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("name", "outcome"), [("awq", "unmerged to"), ("nf4-nested", "Merged the adapter")])
def test_a_quantised_base_takes_an_adapter(make_llm, tmp_path, log_lines, name, outcome):
    base = Path(__file__).parent.parent / "weights/fixtures" / name
    settings = {"use_dora": True, "target_modules": ["v_proj", "up_proj", "lm_head"], "modules_to_save": ["norm"]}
    oracle = write_adapter(dequantised_copy(base, tmp_path / "plain"), tmp_path / "adapter", **settings)
    assert_matches(make_llm(tmp_path / "adapter", base_model=base), oracle, tolerance=0.02)
    assert sum(outcome in line for line in log_lines) == 1


def test_a_base_saved_without_its_head_takes_the_adapter(make_llm, bases, tmp_path):
    oracle = write_adapter(bases("gpt2"), tmp_path / "adapter", target_modules=["c_attn", "lm_head"])
    load_oracle(bases("gpt2")).transformer.save_pretrained(tmp_path / "base")
    shutil.copy(bases("gpt2") / "config.json", tmp_path / "base")
    assert_matches(make_llm(tmp_path / "adapter", base_model=tmp_path / "base"), oracle)


def test_a_config_beside_the_adapter_is_passed_over(make_llm, bases, tmp_path):
    oracle = write_adapter(bases("phi"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi-msft", "quantization_config": {"a": 1}}))
    assert_matches(make_llm(tmp_path), oracle)


def test_an_adapter_beside_full_weights_is_applied_once(make_llm, bases, tmp_path):
    oracle = write_adapter(bases("llama"), tmp_path)
    copy.deepcopy(oracle).merge_and_unload().save_pretrained(tmp_path)
    assert_matches(make_llm(tmp_path), oracle)
    assert_matches(make_llm(tmp_path, base_model="already-merged"), oracle)
    shutil.copy(bases("llama") / "model.safetensors", tmp_path)
    assert_matches(make_llm(tmp_path), oracle)
    assert_matches(make_llm(tmp_path, base_model=tmp_path), oracle)


@pytest.mark.parametrize("case", ["dora-everywhere", "saved-modules", "tied-token-rows", "phi-biases"])
def test_a_whole_state_dict_loads_as_the_model_or_as_the_adapter(make_llm, bases, tmp_path, log_lines, case):
    base, settings = ADAPTERS[case]
    oracle = trained_model(bases(base), **settings)
    oracle.peft_config["default"].save_pretrained(tmp_path)
    torch.save(oracle.state_dict(), tmp_path / "pytorch_model.bin")
    assert_matches(make_llm(tmp_path), oracle)
    assert sum("merge_adapter()" in line for line in log_lines) == 1  # nothing in the file says that it is unmerged
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "adapter_model.bin")
    assert_matches(make_llm(tmp_path), oracle)


def test_prefixed_weights_need_adapter_settings_only_if_they_hold_an_adapter(make_llm, tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    state = trained_model(tiny_llama).state_dict()
    torch.save(state, tmp_path / "pytorch_model.bin")
    with refused("unmerged adapter.*adapter_config.json"):
        make_llm(tmp_path)
    torch.save({name: tensor for name, tensor in state.items() if "lora_" not in name}, tmp_path / "pytorch_model.bin")
    assert_matches(make_llm(tmp_path), load_oracle(tiny_llama))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda all: {name.replace("layers.1", "layers.2"): each for name, each in all.items()}, "layers.2.*no layer"),
        (lambda all: {name.replace("q_proj", "k_proj"): each for name, each in all.items()}, r"k_proj.lora_B.*\[32, 4"),
        (lambda all: all | {"base_model.model.score.weight": torch.ones(2, 96)}, "score.weight.*no layer"),
        (lambda all: all | {"base_model.model.model.norm.weight": torch.ones(9)}, r"norm.weight.*\[9\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(make_llm, tiny_llama, tmp_path, edit, message):
    write_adapter(tiny_llama, tmp_path, target_modules=["q_proj"])
    rewrite(tmp_path / "adapter_model.safetensors", edit)
    with refused(message):
        make_llm(tmp_path)


def test_a_lora_bias_with_no_bias_to_join_is_refused(make_llm, tiny_llama, tmp_path):
    write_adapter(tiny_llama, tmp_path, target_modules=["q_proj"], lora_bias=True)
    with refused("lora_bias.*q_proj"):
        make_llm(tmp_path)


def test_dummy_weights_take_an_adapter(make_llm, bases, tmp_path):
    write_adapter(bases("tied"), tmp_path, target_modules=["q_proj", *BOTH_ENDS], vocab_size=GROWN)
    llm = make_llm(tmp_path, load_format="dummy")
    assert llm.generate({"prompt_token_ids": [GROWN - 1]}, SamplingParams(max_tokens=1), use_tqdm=False)
