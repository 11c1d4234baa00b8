"""Quantised models through the public API, against their dequantised weights in transformers."""

import asyncio
import copy
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.checkpoints import FAMILIES, GEMMA4_EXPERTS, tiny_checkpoint, tiny_model, write_checkpoint
from tests.config.folders import refused
from tests.core.oracle import (
    all_tokens,
    assert_errs_as_little,
    has_experts,
    load_oracle,
    random_prompts,
)
from tests.core.quantised_twins import fp8_in_blocks, mixture_from_fixture, mxfp4
from tests.kernels.cards import OLDER_CARDS
from tests.weights.quantised_checkpoints import FIXTURES, NAMES, matrices_of
from tokenmill import LLM, AsyncEngineArgs, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.model_json import config_entries, model_config
from tokenmill.config.options import EngineArgs
from tokenmill.config.quantisation_scheme import on_load_scheme
from tokenmill.core import sizing
from tokenmill.core.footprint import weight_bytes
from tokenmill.errors import CapacityError
from tokenmill.v1.engine.async_llm import AsyncLLM
from tokenmill.weights.quantised.on_load import quantise
from tokenmill.weights.quantised.stacking import dense, warn_of_dequantising

BENCHMARK_MODELS = Path(__file__).parents[2] / "benchmarks/models"
SMALL = {"num_gpu_blocks_override": 32, "max_model_len": 128}
ENDINGS = ("proj", "in_proj_qkv", "in_proj_z")  # of the modules that published checkpoints quantise
IN_FLOATS = ("in_proj_a", "in_proj_b", "shared_expert_gate")


def round_to_fp8(_, arguments):
    inputs, *others = arguments
    scales = inputs.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((inputs / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs.dtype), *others


def check_accuracy(llm, device, exact, matrices, with_fp8_inputs=()):
    """`exact` is a float32 model, which gets these matrices."""
    for module, matrix in matrices.items():
        layer = exact.get_submodule(module)
        layer.weight.data.copy_(dense(matrix).T if isinstance(layer, transformers.Conv1D) else dense(matrix))
    rounded = copy.deepcopy(exact).bfloat16()
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        for module in {*with_fp8_inputs, *(name for name in matrices if getattr(matrices[name], "fp8_inputs", False))}:
            rounded.get_submodule(module).register_forward_pre_hook(round_to_fp8)
    prompts = random_prompts([5, 60, 30] if has_experts(exact) else [5, 60], exact.config.get_text_config().vocab_size)
    assert_errs_as_little(llm, exact, rounded, prompts, factor=2, max_tokens=12)


def plain_parts_of(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    tensors = load_file(folder / "model.safetensors")
    model.load_state_dict({name: tensors[name] for name in tensors if "norm" in name or "embed" in name}, strict=False)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_stored_formats_err_at_most_twice_as_much_as_bfloat16(make_llm, device, name):
    """The AWQ and GPTQ checkpoints run in their own float16."""
    folder = FIXTURES / name
    llm = make_llm(folder, dtype="bfloat16" if name.startswith("ct-") else "auto", **SMALL)
    check_accuracy(llm, device, plain_parts_of(folder), matrices_of(folder))


@pytest.mark.gpu
@pytest.mark.parametrize(("card", "path"), [("l4", "with CUDA and Triton"), ("t4", "with Triton kernels")])
def test_awq_in_float16_on_the_kernels_of_older_cards(pose_as, log_lines, card, path):
    pose_as(**OLDER_CARDS[card])
    llm = LLM(FIXTURES / "awq", skip_tokenizer_init=True, max_num_seqs=16, **SMALL)
    assert path in log_lines[0] and "float16, AWQ int4" in log_lines[1]
    check_accuracy(llm, "cuda", plain_parts_of(FIXTURES / "awq"), matrices_of(FIXTURES / "awq"))


@pytest.mark.parametrize("family", ["qwen3", "phi3", "gemma3", "qwen3_moe", "qwen3_5_moe_text"])
def test_fp8_in_blocks_of_128(make_llm, device, tmp_path, log_lines, family):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "moe_intermediate_size": 256}
    plain = tiny_checkpoint(family, tmp_path / "plain", **sizes)
    folder, twin = fp8_in_blocks(
        plain, load_file(plain / "model.safetensors"), tmp_path, tuple(f"{each}.weight" for each in ENDINGS)
    )
    exact = load_oracle(twin)
    layers = {name: layer for name, layer in exact.named_modules() if name.endswith(ENDINGS) and "vision" not in name}
    warn_of_dequantising.cache_clear()
    check_accuracy(make_llm(folder, dtype="bfloat16", **SMALL), device, exact, {}, with_fp8_inputs=layers)
    assert not any("dequantised" in line for line in log_lines)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        *((family, "int4") for family in FAMILIES),
        ("llama", "int8"),
        ("qwen2", "fp8"),
        ("mixtral", "int8"),
        ("gpt_oss", "fp8"),
    ],
)
def test_quantised_on_load(make_llm, device, tmp_path, family, target):
    """GPT-2, OPT and Gemma tie their embeddings, which then share the head's codes. Routers stay as they are."""
    exact, matrices = load_oracle(tiny_checkpoint(family, tmp_path)), {}
    for module, layer in exact.named_modules():
        scheme = on_load_scheme(target, is_head=module == "lm_head")
        if scheme and isinstance(layer, torch.nn.Linear | transformers.Conv1D) and not module.endswith(IN_FLOATS):
            weight = layer.weight.data.T if isinstance(layer, transformers.Conv1D) else layer.weight.data
            matrices[module] = quantise(weight, scheme, torch.device(device))
        elif module.endswith(".experts"):
            pytest.importorskip("transformers", minversion="5")  # 4 has no stacks, and its routers are Linear
            for stack in (layer.gate_up_proj.data, layer.down_proj.data):
                for weight in stack.mT if family == "gpt_oss" else stack:
                    weight.copy_(quantise(weight, scheme, torch.device(device)).dequantised())
    check_accuracy(make_llm(tmp_path, dtype="bfloat16", quantization=target, **SMALL), device, exact, matrices)


@pytest.mark.parametrize("name", ["awq", "autogptq-4-ordered", "autogptq-8-rows", "ct-packed", "ct-bytes", "ct-nvfp4"])
def test_stored_formats_of_experts(make_llm, device, tmp_path, name):
    folder, twin = mixture_from_fixture(name, tmp_path)
    attention = {module: each for module, each in matrices_of(FIXTURES / name).items() if "self_attn" in module}
    check_accuracy(make_llm(folder, dtype="bfloat16", **SMALL), device, load_oracle(twin), attention)


def test_experts_stay_packed_unless_they_have_an_activation_order(make_llm, tmp_path, log_lines):
    def codes(name):
        llm = make_llm(mixture_from_fixture(name, tmp_path / name)[0], dtype="bfloat16", **SMALL)
        experts = llm._local._engine.runner.model.layers[0].mlp.experts
        return [matrix.encoding and matrix.encoding.code for matrix in (experts.router, experts.up, experts.down)]

    warn_of_dequantising.cache_clear()
    assert codes("awq") == [None, "int4", "int4"]
    assert not any("dequantised" in line for line in log_lines)
    assert codes("autogptq-4-ordered") == [None, None, None]
    assert sum("experts" in line and "dequantised" in line for line in log_lines) == 1


def test_fp8_in_the_tensors_that_hold_all_experts(make_llm, device, tmp_path):
    plain = tiny_checkpoint("mixtral", tmp_path / "plain")
    stacks = load_oracle(plain).state_dict()
    folder, twin = fp8_in_blocks(plain, stacks, tmp_path, endings=("gate_up_proj", "down_proj"))
    exact = load_oracle(twin)
    experts = [name for name, _ in exact.named_modules() if name.endswith(".experts")]
    check_accuracy(make_llm(folder, dtype="bfloat16", **SMALL), device, exact, {}, with_fp8_inputs=experts)


def test_mxfp4_is_what_transformers_dequantises_it_to(make_llm, device, tmp_path, log_lines):
    folder, twin = mxfp4(tmp_path)
    check_accuracy(make_llm(folder, dtype="bfloat16", quantization="mxfp4", **SMALL), device, load_oracle(twin), {})
    assert any("MXFP4 experts" in line for line in log_lines)


@pytest.mark.parametrize(
    ("family", "settings", "code"),
    [("gpt_oss", {"quant_method": "mxfp4"}, "fp4"), ("qwen3_moe", {"quant_method": "awq", "group_size": 32}, "int4")],
)
def test_dummy_experts_are_in_the_format_of_the_config(make_llm, tmp_path, family, settings, code):
    folder = write_checkpoint(tmp_path, tiny_model(family).config, {}, quantization_config=settings)
    llm = make_llm(folder, dtype="bfloat16", load_format="dummy", **SMALL)
    experts = llm._local._engine.runner.model.layers[0].mlp.experts
    assert (experts.router.encoding, experts.up.encoding.code, experts.down.encoding.code) == (None, code, code)
    (output,) = llm.generate(random_prompts([20]), SamplingParams(max_tokens=4, logprobs=0), use_tqdm=False)
    assert -40 < output.outputs[0].cumulative_logprob < 0


def test_nf4_is_said_to_be_dequantised_and_may_be_quantised_again(make_llm, log_lines):
    make_llm(FIXTURES / "nf4-nested", quantization="int8", **SMALL)
    assert sum("NF4" in line and "dequantised" in line and "int8" in line for line in log_lines) == 1


@pytest.mark.parametrize("name", ["llama3-8b-int4", "llama3-8b-fp8"])
def test_dummy_weights_give_finite_logprobs(make_llm, name):
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8, "num_hidden_layers": 4}
    overrides = shape | {"vocab_size": 512, "eos_token_id": 2}
    llm = make_llm(BENCHMARK_MODELS / name, dtype="float16", load_format="dummy", hf_overrides=overrides, **SMALL)
    (output,) = llm.generate(random_prompts([20]), SamplingParams(max_tokens=4, logprobs=0), use_tqdm=False)
    assert -40 < output.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_dummy_weights_of_the_newer_families(make_llm, name):
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 512, "eos_token_id": 2}
    overrides = {"text_config": shape} if name == "qwen3.5" else shape | {"vocab_size_per_layer_input": 512}
    llm = make_llm(BENCHMARK_MODELS / name, dtype="bfloat16", load_format="dummy", hf_overrides=overrides, **SMALL)
    (output,) = llm.generate(random_prompts([20]), SamplingParams(max_tokens=4, logprobs=0), use_tqdm=False)
    assert -40 < output.outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize(
    ("family", "overrides"), [("qwen3_5_moe_text", {}), ("gemma4_text", {}), ("gemma4_text", GEMMA4_EXPERTS)]
)
def test_the_estimate_of_weights_counts_every_matrix(family, overrides):
    model = tiny_model(family, **overrides)
    small = ("mlp.gate.weight", "expert_gate.weight", "router.proj.weight", "conv1d.weight")
    matrices = [each for name, each in model.named_parameters() if each.ndim > 1 and not name.endswith(small)]
    config = model_config(config_entries(json.loads(model.config.to_json_string()), None, "tiny"))
    assert weight_bytes(config, torch.float32) == sum(each.nbytes for each in matrices)


def test_weights_are_sized_as_they_are_packed(monkeypatch):
    def check(name, **options):
        config = resolve(EngineArgs(str(BENCHMARK_MODELS / name), skip_tokenizer_init=True, **options))
        sizing.check_weights_fit(config, torch.device("cpu"), torch.bfloat16)

    monkeypatch.setattr(sizing, "free_bytes", lambda _: 6 * 10**9)
    check("llama3-8b-int4")
    check("llama3-8b", quantization="int4")
    with refused(r"8\.5 GiB.*smaller model", CapacityError):
        check("llama3-8b-fp8")
    with refused("quantization=", CapacityError):
        check("llama3-8b")


def test_a_step_on_a_gpu_has_room_to_unpack_the_largest_matrix():
    def step_bytes(name, **options):
        config = resolve(EngineArgs(str(BENCHMARK_MODELS / name), skip_tokenizer_init=True, **options))
        kernels = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float16, activation_dtype=torch.float16)
        return sizing.step_bytes(config.model, sizing.wanted_limits(config, torch.device("cpu")), kernels)

    assert step_bytes("llama3-8b-int4") - step_bytes("llama3-8b") == 2 * 14336 * 4096 * 2
    assert step_bytes("llama3-8b", quantization="int4") - step_bytes("llama3-8b") == 128256 * 4096 * 2


def test_the_settings_reach_an_engine_in_its_own_process(make_llm, device):
    folder, (prompt,) = FIXTURES / "gptqmodel-v1-dynamic", random_prompts([9], 32)
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)

    async def generate():
        options = SMALL | {"skip_tokenizer_init": True, "device": device, "dtype": "float32", "block_size": 16}
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs(str(folder), quantization="gptq_marlin", **options))
        try:
            return [output async for output in engine.generate(prompt, params, "0")][-1]
        finally:
            engine.shutdown()

    (expected,) = make_llm(folder, **SMALL).generate([prompt], params, use_tqdm=False)
    assert all_tokens(asyncio.run(generate())) == all_tokens(expected)
