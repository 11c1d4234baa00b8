"""Sizing, the choice of device and kernels, and checkpoints that are not what their config says."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tests.kernels.cards import OLDER_CARDS
from tokenmill import LLM, SamplingParams
from tokenmill.errors import DeviceError

PARAMS = SamplingParams(max_tokens=20, ignore_eos=True, seed=0, logprobs=2)


def limits_of(llm):
    return llm._local._engine.scheduler.limits


def largest_error(llm, oracle):
    return errors_against(oracle, llm.generate(random_prompts([3, 150, 40]), PARAMS, use_tqdm=False)).max()


def refusal(error_type, make, *args, **options):
    with pytest.raises(error_type) as caught:
        make(*args, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_the_cache_is_no_larger_than_requests_could_fill(make_llm, tiny_llama, log_lines):
    assert limits_of(make_llm(tiny_llama, max_num_seqs=3, max_model_len=100)).num_blocks == 3 * 7
    assert len(log_lines) == 3
    assert "336 tokens" in log_lines[2]


def test_a_default_context_is_fitted_and_a_chosen_one_refused(make_llm, tiny_llama, log_lines):
    block_bytes = 16 * 2 * 2 * 2 * 16 * 4
    llm = make_llm(tiny_llama, kv_cache_memory_bytes=3 * block_bytes)
    assert llm.llm_engine.model_config.max_model_len == 48
    assert any("cut from the model's 256 tokens to the 48" in line for line in log_lines)
    (output,) = llm.generate(random_prompts([40]), SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
    assert len(output.outputs[0].token_ids) == 8
    message = refusal(ValueError, make_llm, tiny_llama, kv_cache_memory_bytes=3 * block_bytes, max_model_len=49)
    assert "max_model_len=49" in message and "kv_cache_memory_bytes" in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"load_format": "dummy", "hf_overrides": {"num_hidden_layers": 4000, "hidden_size": 6 * 8192}}, "The weights"),
        ({"num_gpu_blocks_override": 10**9}, "lower kv_cache_memory_bytes or num_gpu_blocks_override"),
        ({"kv_cache_memory_bytes": 10}, "raise kv_cache_memory_bytes"),
    ],
)
def test_too_little_memory(make_llm, tiny_llama, options, words):
    assert words in refusal(ValueError, make_llm, tiny_llama, **options)


def test_the_cpu_cache_stays_within_a_containers_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr("tokenmill.config.host.available_memory_bytes", lambda: 40 * 2**20)
    llm = LLM(tiny_llama, device="cpu", skip_tokenizer_init=True, dtype="float32")
    assert 2**20 < limits_of(llm).num_blocks * 8192 < 30 * 2**20


@pytest.mark.gpu
def test_gpu_memory_utilization_bounds_the_whole_engine(tiny_llama):
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[1]
    overrides = {"max_position_embeddings": 2**17}
    llm = LLM(tiny_llama, skip_tokenizer_init=True, gpu_memory_utilization=0.05, hf_overrides=overrides)
    llm.generate(random_prompts([4000] * 8), PARAMS, use_tqdm=False)
    assert 0.02 * total < torch.cuda.memory_reserved() - before < 0.05 * total


@pytest.mark.parametrize(
    ("build", "words"), [(None, "built without CUDA"), ("13.0", "driver is too old for CUDA 13.0")]
)
def test_a_card_that_torch_cannot_use_is_an_error_unless_the_cpu_is_asked_for(tiny_llama, monkeypatch, build, words):
    monkeypatch.setattr("tokenmill.config.host.nvidia_card_visible", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    message = refusal(DeviceError, LLM, tiny_llama, skip_tokenizer_init=True)
    assert words in message and 'device="cpu"' in message
    assert LLM(tiny_llama, skip_tokenizer_init=True, device="cpu").generate(random_prompts([3]), use_tqdm=False)


def test_without_tuned_kernels_the_reference_serves_and_says_so(make_llm, tiny_llama, device, monkeypatch, log_lines):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    if device == "cuda":
        monkeypatch.setattr("tokenmill.kernels.triton.card.Card.launch", no_compiler)
    else:
        monkeypatch.setattr("tokenmill.kernels.cpu.library.runnable_variants", list)
    assert largest_error(make_llm(tiny_llama, async_scheduling=True), load_oracle(tiny_llama)) < 1e-3
    assert "slower" in log_lines[0] and "C compiler" in log_lines[0] and "reference kernels" in log_lines[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("card", "path", "dtype"),
    [
        (OLDER_CARDS["t4"], "with Triton kernels and cuBLAS", "float16"),
        (OLDER_CARDS["l4"], "with CUDA and Triton kernels", "bfloat16"),
        ({"recent_stack": False}, "with Triton kernels and cuBLAS", "bfloat16"),
    ],
)
def test_the_paths_of_older_cards_and_older_torch(tiny_llama, pose_as, log_lines, card, path, dtype):
    pose_as(**card)
    llm = LLM(tiny_llama, skip_tokenizer_init=True, max_num_seqs=8, max_num_batched_tokens=64)
    assert path in log_lines[0] and f" {dtype})" in log_lines[1]
    assert largest_error(llm, load_oracle(tiny_llama)) < (0.05 if dtype == "float16" else 0.4)


@pytest.mark.gpu
def test_a_t4_whose_kernels_are_miscompiled_falls_back(tiny_llama, pose_as, monkeypatch, log_lines):
    pose_as(**OLDER_CARDS["t4"])
    wrong = {"scale": 0.01, "CAP": 0}
    monkeypatch.setattr("tokenmill.kernels.triton.attention.prefill.score_arguments", lambda spec: wrong)
    llm = LLM(tiny_llama, skip_tokenizer_init=True, max_num_seqs=8)
    assert "gets prefill wrong" in log_lines[0]
    assert largest_error(llm, load_oracle(tiny_llama)) < 0.05
    assert "has no bfloat16" in refusal(ValueError, LLM, tiny_llama, skip_tokenizer_init=True, dtype="bfloat16")


def rewritten(folder, change):
    path = folder / "model.safetensors"
    weights = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(weights, path)
    return folder


def cpu_llm(folder):
    return LLM(folder, skip_tokenizer_init=True, device="cpu", dtype="float32")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: {name: tensor for name, tensor in w.items() if "1.mlp.up_proj" not in name}, "layers.1.mlp.up_proj"),
        (lambda w: {name: tensor for name, tensor in w.items() if "lm_head" not in name}, "lm_head.weight"),
        (lambda w: w | {"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "layers.0.self_attn.q_proj.bias"),
        (lambda w: w | {"model.norm.weight": torch.ones(95)}, "model.norm.weight"),
    ],
)
def test_a_missing_left_over_or_misshapen_tensor_is_named(tmp_path, change, words):
    assert words in refusal(ValueError, cpu_llm, rewritten(tiny_checkpoint("llama", tmp_path), change))


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", lambda w: w | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
        ("llama", lambda w: w | {"lm_head.weight": w[EMBEDDING].clone()}),
        ("llama", lambda w: {"lm_head.weight" if name == EMBEDDING else name: tensor for name, tensor in w.items()}),
        (
            "gpt2",
            lambda w: (
                {name.removeprefix("transformer."): t for name, t in w.items()} | {"h.0.attn.bias": torch.ones(1)}
            ),
        ),
        ("opt", lambda w: {name.removeprefix("model."): tensor for name, tensor in w.items()}),
    ],
)
def test_checkpoints_as_older_tools_saved_them(tmp_path, family, change):
    folder = tiny_checkpoint(family, tmp_path / "old", tie_word_embeddings=True)
    oracle = load_oracle(tiny_checkpoint(family, tmp_path / "clean", tie_word_embeddings=True))
    assert largest_error(cpu_llm(rewritten(folder, change)), oracle) < 1e-3


def test_a_head_that_differs_from_its_supposed_tie_is_used_and_reported(tmp_path, tiny_llama, log_lines):
    config = tiny_checkpoint("llama", tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    assert largest_error(cpu_llm(tmp_path), load_oracle(tiny_llama)) < 1e-3
    assert any("their weights differ" in line for line in log_lines)
