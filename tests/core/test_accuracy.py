"""Logprobs against transformers', through the public API."""

from functools import partial
from itertools import product

import pytest
import torch
import transformers

from tests.checkpoints import FAMILIES, GEMMA4_EXPERTS, MIXTURES, tiny_checkpoint, tiny_model
from tests.config.folders import refused
from tests.core.oracle import (
    IS_VERSION_4,
    all_tokens,
    assert_errs_as_little,
    errors_against,
    load_oracle,
    oracle_logits,
    random_prompts,
    reported_and_expected,
)
from tokenmill import LLM, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.model_json import config_entries, model_config
from tokenmill.config.options import EngineArgs
from tokenmill.kernels import choice
from tokenmill.layers.rotary import Rotary


def rope(kind, **settings):
    if IS_VERSION_4:
        return {"rope_theta": 500.0, "rope_scaling": {"rope_type": kind, **settings}}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


TRAINED = {"original_max_position_embeddings": 64, "factor": 4.0}
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "llama-biases-tied": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-linear": ("llama", rope("linear", factor=2.0)),
    "llama-llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED)),
    "llama-yarn": ("llama", rope("yarn", **TRAINED)),
    "llama-yarn-tuned": (
        "llama",
        rope("yarn", beta_fast=8, beta_slow=2, truncate=False, attention_factor=1.3, **TRAINED),
    ),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}),
    "phi-qk-norm": ("phi", {"qk_layernorm": True, "num_key_value_heads": 1}),
    "phi3-window": ("phi3", {"sliding_window": 21, "partial_rotary_factor": 1.0, "tie_word_embeddings": True}),
    "mixtral-window": ("mixtral", {"sliding_window": 21, "num_experts_per_tok": 3, "hidden_act": "gelu"}),
    "qwen3_moe-sparse": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True}
        | {"attention_bias": True, "use_sliding_window": True, "sliding_window": 21},
    ),
    "gpt_oss-full-first": (
        "gpt_oss",
        {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": False},
    ),
    "gemma3-older-spelling": (
        "gemma3_text",
        {"layer_types": None, "sliding_window_pattern": 3, "num_hidden_layers": 3, "final_logit_softcapping": 3.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500.0, "rope_local_base_freq": 50.0}
        | {"attention_bias": True, "tie_word_embeddings": False},
    ),
    "gemma4-experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4-wide-heads": (
        "gemma4_text",
        {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
        | {"attention_k_eq_v": True, "attention_bias": True, "tie_word_embeddings": False},
    ),
    "qwen3_5-wide-heads": (
        "qwen3_5_text",
        {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 3}
        | {"linear_num_value_heads": 2, "num_attention_heads": 2, "attention_bias": True, "tie_word_embeddings": True}
        | rope("yarn", **TRAINED),
    ),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48}),
    "opt-bare": ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False, "tie_word_embeddings": False}),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 100}),
}
GENERATED = SamplingParams(max_tokens=24, ignore_eos=True, seed=0, logprobs=3)
SCORED = SamplingParams(max_tokens=24, ignore_eos=True, seed=1, logprobs=3, prompt_logprobs=2)


def check_under_pressure(llm, oracle, prompts):
    """Odd chunks, a cache too small for all at once, and then prompts that continue what it holds."""
    outputs = llm.generate(prompts, [GENERATED, SCORED] * (len(prompts) // 2), use_tqdm=False)
    assert llm._local._engine.scheduler.num_preemptions > 0
    assert all(len(out.prompt_logprobs) == len(out.prompt_token_ids) for out in outputs[1::2])
    longer = {"prompt_token_ids": [*all_tokens(outputs[-1]), 5, 6]}
    repeats = llm.generate([longer] * 3, [GENERATED, GENERATED, SCORED], use_tqdm=False)
    assert repeats[1].num_cached_tokens >= 32
    assert errors_against(oracle, outputs + repeats).max() < 1e-3


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_matches_transformers(make_llm, tmp_path, variant):
    if IS_VERSION_4 and variant in ("llama-yarn-tuned", "gpt2-scaled"):
        pytest.skip("transformers 4 treats one of these settings otherwise than 5, which we follow")
    family, settings = VARIANTS[variant]
    folder = tiny_checkpoint(family, tmp_path, **settings)
    llm = make_llm(folder, max_num_batched_tokens=23, num_gpu_blocks_override=11, async_scheduling=True)
    check_under_pressure(llm, load_oracle(folder), random_prompts([1, 47, 16, 33, 90, 30]))


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
@pytest.mark.slow
def test_float32_matches_transformers_on_real_weights(request, name):
    model = request.getfixturevalue(name)
    llm = LLM(model, dtype="float32", device="cpu", max_num_batched_tokens=23, num_gpu_blocks_override=7)
    text = "The mill stood at the bend of the river, and every morning its wheel began to turn before the village woke."
    check_under_pressure(llm, load_oracle(model), ["Hello", text, "def add(a, b):", text[::-1][:40]])


def test_dynamic_scaling_follows_transformers_past_the_trained_length(make_llm, tmp_path):
    folder = tiny_checkpoint("llama", tmp_path, max_position_embeddings=40, **rope("dynamic", factor=4.0))
    llm = make_llm(folder, max_num_batched_tokens=23, num_gpu_blocks_override=12)
    (longest,) = random_prompts([90])
    prompts = [{"prompt_token_ids": longest["prompt_token_ids"][:length]} for length in (33, 90, 70, 70)]
    outputs = llm.generate(prompts, [SCORED, SCORED, GENERATED, GENERATED], use_tqdm=False)
    for output in outputs:
        # transformers' frequencies depend on the length at each call, so it too must go token by token.
        oracle, cache, rows = load_oracle(folder), None, []
        for token_ids in [output.prompt_token_ids, *([token] for token in output.outputs[0].token_ids)]:
            with torch.no_grad():
                result = oracle(torch.tensor([token_ids]), past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            rows.append(result.logits[0].log_softmax(-1))
        reported, expected = reported_and_expected(output, torch.cat(rows))
        assert (reported - expected).abs().max() < 1e-3


@pytest.mark.parametrize("length", [40, 90])
def test_longrope_has_the_rows_of_transformers(length):
    factors = {"short_factor": [1 + pair / 4 for pair in range(6)], "long_factor": [2.0 + pair for pair in range(6)]}
    model = tiny_model("phi3", original_max_position_embeddings=40, rope_scaling={"type": "longrope", **factors})
    cosines, sines = model.model.rotary_emb(torch.zeros(1), torch.arange(length)[None])
    config = model_config(config_entries(model.config.to_dict(), None, "tiny"))
    rotary = Rotary(config.rotary, 100, 10, torch.device("cpu"))
    rows = rotary.table[rotary.first_long_row if length > config.rotary.switch_length else 0 :][:length]
    torch.testing.assert_close(rows, torch.cat([cosines[0, :, :6], sines[0, :, :6]], dim=1))


def test_gemma_caps_the_scores_of_attention(make_llm, tmp_path, monkeypatch):
    """transformers has the cap in Gemma 3's attention function, but does not hand it the config's value."""
    gemma = transformers.models.gemma3.modeling_gemma3
    monkeypatch.setattr(gemma, "eager_attention_forward", partial(gemma.eager_attention_forward, softcap=1.5))
    oracle = load_oracle(tiny_checkpoint("gemma3_text", tmp_path, attn_logit_softcapping=1.5))
    oracle.set_attn_implementation("eager")
    outputs = make_llm(tmp_path, max_num_batched_tokens=23).generate(random_prompts([3, 47]), SCORED, use_tqdm=False)
    assert errors_against(oracle, outputs).max() < 1e-3


def test_gemma_never_runs_in_float16(make_llm, tmp_path, monkeypatch):
    tiny_model("gemma3_text").half().save_pretrained(tmp_path)
    with refused('overflow in float16; pass dtype="bfloat16"'):
        make_llm(tmp_path, dtype="float16")
    model = resolve(EngineArgs(str(tmp_path), skip_tokenizer_init=True)).model
    assert choice.choose_dtype("auto", model, torch.device("cpu")) == torch.bfloat16
    monkeypatch.setattr(choice, "_has_bfloat16", lambda _: False)
    assert choice.choose_dtype("auto", model, torch.device("cuda")) == torch.float32


def check_16_bits(llm, folder, dtype, device, prompts):
    exact, rounded = load_oracle(folder), load_oracle(folder, getattr(torch, dtype), device)
    assert_errs_as_little(llm, exact, rounded, prompts, factor=1.5, max_tokens=40)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [each for each in product(FAMILIES, ["bfloat16", "float16"]) if each != ("gemma3_text", "float16")],
)
def test_16_bits_err_little_more_than_transformers(make_llm, device, tmp_path, family, dtype):
    folder = tiny_checkpoint(family, tmp_path)
    llm = make_llm(folder, dtype=dtype, max_num_batched_tokens=37)
    check_16_bits(
        llm, folder, dtype, device, random_prompts([5, 60, 100, 30, 45] if family in MIXTURES else [5, 60, 100])
    )


def test_16_bits_with_experts_beside_the_mlp(make_llm, device, tmp_path):
    folder = tiny_checkpoint("gemma4_text", tmp_path, **GEMMA4_EXPERTS)
    llm = make_llm(folder, dtype="bfloat16", max_num_batched_tokens=37)
    check_16_bits(llm, folder, "bfloat16", device, random_prompts([5, 60, 100, 30, 45]))


def test_16_bits_on_real_weights(smollm2):
    llm = LLM(smollm2, device="cpu")
    check_16_bits(llm, smollm2, "bfloat16", "cpu", ["The mill stood at the bend of the river, and every morning"])


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "gemma3_text", "gemma4_text", "qwen3_5_text"])
def test_replayed_steps_draw_what_transformers_would(make_llm, tmp_path, family):
    """Logprobs take the head out of its recording, so this asks for none. The batch passes through many sizes."""
    folder = tiny_checkpoint(family, tmp_path)
    llm = make_llm(folder, dtype="bfloat16", max_num_seqs=40, max_num_batched_tokens=70)
    prompts = random_prompts([1 + 7 * index % 50 for index in range(60)])
    params = [SamplingParams(temperature=0, max_tokens=2 + index, ignore_eos=True) for index in range(60)]
    oracle = load_oracle(folder)
    for output in llm.generate(prompts, params, use_tqdm=False):
        logits = oracle_logits(oracle, all_tokens(output))[len(output.prompt_token_ids) - 1 : -1]
        chosen = logits.gather(1, torch.tensor(output.outputs[0].token_ids)[:, None])[:, 0]
        # A near tie in 16 bits, where transformers' own Qwen3.5 is off by 0.51. A wrong token would be off by about 4.
        assert (logits.amax(1) - chosen).max() < (0.7 if family == "qwen3_5_text" else 0.35)
