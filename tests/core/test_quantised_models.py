"""Quantised models through the public API, against their dequantised weights in transformers."""

import asyncio
import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.checkpoints import FAMILIES, tiny_checkpoint
from tests.config.folders import refused
from tests.core.oracle import all_tokens, load_oracle, oracle_logits, random_prompts, reported_and_expected
from tests.kernels.cards import OLDER_CARDS
from tests.weights.quantised_checkpoints import FIXTURES, NAMES, matrices_of
from tokenmill import LLM, AsyncEngineArgs, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.config.quantisation_scheme import on_load_scheme
from tokenmill.core import sizing
from tokenmill.errors import CapacityError
from tokenmill.v1.engine.async_llm import AsyncLLM
from tokenmill.weights.quantised.on_load import quantise
from tokenmill.weights.quantised.stacking import dense

BENCHMARK_MODELS = Path(__file__).parents[2] / "benchmarks/models"
SMALL = {"num_gpu_blocks_override": 32, "max_model_len": 128}


def round_to_fp8(_, arguments):
    (inputs,) = arguments
    scales = inputs.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((inputs / scales).to(torch.float8_e4m3fn).float() * scales).to(inputs.dtype)


def check_accuracy(llm, device, exact, matrices):
    """`exact` is a float32 model, which gets these matrices."""
    for module, matrix in matrices.items():
        layer = exact.get_submodule(module)
        layer.weight.data.copy_(dense(matrix).T if isinstance(layer, transformers.Conv1D) else dense(matrix))
    rounded = copy.deepcopy(exact).bfloat16()
    if device == "cuda" and torch.cuda.get_device_capability() >= (8, 9):
        for module, matrix in matrices.items():
            if getattr(matrix, "fp8_inputs", False):
                rounded.get_submodule(module).register_forward_pre_hook(round_to_fp8)
    params = SamplingParams(max_tokens=12, ignore_eos=True, seed=0, logprobs=5, prompt_logprobs=5)
    ours, theirs = [], []
    for output in llm.generate(random_prompts([5, 60], exact.config.vocab_size), params, use_tqdm=False):
        truth, own = (oracle_logits(model, all_tokens(output)).log_softmax(-1) for model in (exact, rounded))
        reported, expected = reported_and_expected(output, truth)
        ours.append((reported - expected).abs())
        theirs.append((reported_and_expected(output, own)[1] - expected).abs())
    assert torch.cat(ours).mean() <= 2 * torch.cat(theirs).mean()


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


def test_fp8_in_blocks_of_128(make_llm, device, tmp_path):
    folder = tiny_checkpoint("qwen3", tmp_path, hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    exact, tensors, shapes = load_oracle(folder), {}, {}
    for name, tensor in exact.state_dict().items():
        tensors[name] = tensor.clone()
        if name.endswith("proj.weight"):
            shapes[name.removesuffix(".weight")] = tensor.shape
            tensors[name] = (tensor * 500).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (0.5 + torch.rand([-(-size // 128) for size in tensor.shape])) / 500
    exact.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "model.safetensors").unlink()  # the model in memory may map it
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(exact.config.to_json_string())
    check_accuracy(make_llm(folder, dtype="bfloat16", **SMALL), device, exact, matrices_of(folder, shapes=shapes))


@pytest.mark.parametrize(
    ("family", "target"), [*((family, "int4") for family in FAMILIES), ("llama", "int8"), ("qwen2", "fp8")]
)
def test_quantised_on_load(make_llm, device, tmp_path, family, target):
    """GPT-2 and OPT tie their embeddings, which then share the head's codes."""
    exact, matrices = load_oracle(tiny_checkpoint(family, tmp_path)), {}
    for module, layer in exact.named_modules():
        scheme = on_load_scheme(target, is_head=module == "lm_head")
        if scheme and isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            weight = layer.weight.data.T if isinstance(layer, transformers.Conv1D) else layer.weight.data
            matrices[module] = quantise(weight, scheme, torch.device(device))
    check_accuracy(make_llm(tmp_path, dtype="bfloat16", quantization=target, **SMALL), device, exact, matrices)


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
