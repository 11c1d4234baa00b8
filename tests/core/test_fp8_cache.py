"""kv_cache_dtype="fp8", through the public API."""

import json
from inspect import signature

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import FAMILIES, tiny_checkpoint
from tests.core.oracle import all_tokens, errors_against, load_oracle, random_prompts
from tokenmill import SamplingParams

KINDS = {"fp8": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
SCORED = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=2, prompt_logprobs=1)
GREEDY = SamplingParams(max_tokens=12, ignore_eos=True, temperature=0, logprobs=2)
ONLY_THE_CACHE = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"type": "float"}}


class RoundingOracle:
    """transformers, with keys and values rounded on their way into its cache."""

    def __init__(self, folder, dtype, key_scale=1.0, value_scale=1.0):
        self._model, largest = load_oracle(folder), torch.finfo(dtype).max
        self.device = self._model.device

        def rounded(numbers, scale):
            return (numbers / scale).clamp(-largest, largest).to(dtype).float() * scale

        class RoundingCache(transformers.DynamicCache):
            def update(self, keys, values, *args, **kwargs):
                return super().update(rounded(keys, key_scale), rounded(values, value_scale), *args, **kwargs)

        self._make_cache = RoundingCache

    def __call__(self, token_ids):
        keyword = "cache" if "cache" in signature(self._model.forward).parameters else "past_key_values"  # by version
        return self._model(token_ids, use_cache=True, **{keyword: self._make_cache()})


def with_scales(family, folder, tensors_of_layer, quantisation=ONLY_THE_CACHE):
    """A tiny checkpoint with more tensors below each attention module."""
    tiny_checkpoint(family, folder)
    tensors = load_file(folder / "model.safetensors")
    ends = ("o_proj.weight",) if family == "phi3" else ("q_proj.weight", "c_attn.weight")
    for layer, prefix in enumerate(sorted(name[: -len(ends[0])] for name in tensors if name.endswith(ends))):
        tensors |= {prefix + name: torch.tensor(value) for name, value in tensors_of_layer(layer).items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))
    return folder


def scales_of(llm):
    return [(spec.key_scale, spec.value_scale) for spec in llm._local._engine.runner.model.attention_specs]


def test_the_same_memory_holds_twice_the_tokens(make_llm, tiny_llama):
    def context(**options):
        llm = make_llm(tiny_llama, dtype="float16", kv_cache_memory_bytes=5 * 4096, **options)
        return llm, llm.llm_engine.model_config.max_model_len

    (_, wide), (llm, narrow) = context(), context(kv_cache_dtype="fp8")
    assert (wide, narrow) == (80, 160)
    (output,) = llm.generate(random_prompts([150]), SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
    assert len(all_tokens(output)) == narrow


@pytest.mark.parametrize(("family", "kind"), [("llama", "fp8"), ("qwen3", "fp8_e5m2"), ("phi", "fp8")])
def test_the_error_is_that_of_rounding_the_cache_in_transformers(make_llm, tmp_path, family, kind):
    folder = tiny_checkpoint(family, tmp_path)
    llm = make_llm(folder, kv_cache_dtype=kind, max_num_batched_tokens=23, num_gpu_blocks_override=9)
    outputs = llm.generate(random_prompts([1, 47, 16, 90, 30]), SCORED, use_tqdm=False)
    error = errors_against(load_oracle(folder), outputs).mean()
    assert error < 0.15
    assert errors_against(RoundingOracle(folder, KINDS[kind]), outputs).mean() < error / 10


def test_a_hit_in_the_prefix_cache_gives_what_computing_gives(make_llm, tiny_llama):
    llm = make_llm(tiny_llama, kv_cache_dtype="fp8")
    first, second = (llm.generate(random_prompts([70]), GREEDY, use_tqdm=False)[0] for _ in range(2))
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    assert all_tokens(first) == all_tokens(second)
    assert second.outputs[0].cumulative_logprob == pytest.approx(first.outputs[0].cumulative_logprob, abs=0.02)


def test_calibrated_scales_act_on_an_fp8_cache_and_no_other(make_llm, tiny_llama, tmp_path):
    key_scale, value_scale = 2**-9, 2**-8  # so small that much saturates, which shows
    folder = with_scales("llama", tmp_path, lambda _: {"k_scale": key_scale, "v_scale": value_scale})
    prompts = random_prompts([40, 9])
    outputs = make_llm(folder, kv_cache_dtype="fp8").generate(prompts, SCORED, use_tqdm=False)
    error = errors_against(RoundingOracle(tiny_llama, KINDS["fp8"], key_scale, value_scale), outputs).mean()
    assert error < errors_against(RoundingOracle(tiny_llama, KINDS["fp8"]), outputs).mean() / 50
    outputs = make_llm(folder).generate(prompts, SCORED, use_tqdm=False)
    assert errors_against(load_oracle(tiny_llama), outputs).max() < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_of_each_family_gets_its_own_scales(make_llm, tmp_path, family):
    folder = with_scales(family, tmp_path, lambda layer: {"k_scale": [0.5 + layer], "v_scale": [0.25 + layer]})
    layers = {"gemma4_text": [0, 1, 0, 1], "qwen3_5_text": [0], "qwen3_5_moe_text": [0]}.get(family, [0, 1])
    assert scales_of(make_llm(folder, kv_cache_dtype="fp8")) == [(0.5 + each, 0.25 + each) for each in layers]


@pytest.mark.parametrize(
    ("family", "tensors", "expected"),
    [
        ("llama", {"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, (0.5, 2)),
        ("llama", {"attn.k_scale": 0.5, "attn.v_scale": 2.0, "attn.q_scale": 9.0}, (0.5, 2)),
        ("llama", {"kv_scale": 0.5}, (0.5, 0.5)),
        ("llama", {"k_proj.output_scale": [0.5], "v_proj.output_scale": [2.0]}, (0.5, 2)),
        ("qwen3", {"k_proj.output_scale": [0.5], "v_proj.output_scale": [2.0]}, (1, 2)),
        ("llama", {"k_scale": [[[0.25]], [[0.5]]], "v_scale": [2.0, 1.0], "k_zero_point": [0]}, (0.5, 2)),
        ("llama", {}, (1, 1)),
    ],
    ids=["modelopt", "vllm", "shared", "of_projections", "before_a_norm", "by_head", "none"],
)
def test_spellings_of_the_scales(make_llm, tmp_path, family, tensors, expected):
    settings = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    folder = with_scales(family, tmp_path, lambda _: tensors, settings)
    assert scales_of(make_llm(folder, kv_cache_dtype="fp8")) == [expected] * 2


@pytest.mark.parametrize("bad", [0.0, -1.0, float("nan"), float("inf"), [0.5] * 3], ids=str)
def test_a_useless_scale_is_named_and_replaced(make_llm, tmp_path, log_lines, bad):
    folder = with_scales("llama", tmp_path, lambda layer: {"k_scale": bad if layer else 0.5, "v_scale": 2.0})
    assert scales_of(make_llm(folder, kv_cache_dtype="fp8")) == [(0.5, 2), (1, 2)]
    assert sum("layers.1.self_attn.k_scale" in line for line in log_lines) == 1
