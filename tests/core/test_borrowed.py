"""Models that run on transformers' own layers. tools/sweep_transformers.py tries every type that it has."""

import asyncio
import json
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.config.mock_hub import COMMIT, REPOSITORY, serving
from tests.core.borrowed import shrunk_checkpoint, worst_error
from tests.core.oracle import assert_errs_as_little, load_oracle, oracle_logits, random_prompts
from tests.core.quantised_twins import fp8_in_blocks
from tests.test_imports import modules_after
from tokenmill import AsyncEngineArgs, AsyncLLMEngine, EngineArgs, SamplingParams
from tokenmill.config.borrowed import OLDEST_TRANSFORMERS
from tokenmill.config.engine import resolve
from tokenmill.errors import ModelError, ValidationError
from tokenmill.lora.request import LoRARequest

pytestmark = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST_TRANSFORMERS, reason="transformers is too old"
)
CHUNKED = {"max_num_batched_tokens": 19}
GREEDY = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
TOLERANCE = 1e-3


def eager(folder, dtype=torch.float32):
    oracle = load_oracle(folder, dtype)
    oracle.set_attn_implementation("eager")
    return oracle


def assert_greedy(oracle, outputs):
    for output in outputs:
        prompt, drawn = output.prompt_token_ids, list(output.outputs[0].token_ids)
        logits = oracle_logits(oracle, [*prompt, *drawn])[len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(drawn)), drawn]).max() < TOLERANCE


@pytest.fixture(scope="module")
def olmo2(tmp_path_factory):
    return shrunk_checkpoint("olmo2", tmp_path_factory.mktemp("olmo2"))


@pytest.mark.parametrize(
    ("model_type", "entries"),
    [
        ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9}),
        ("olmo2", {}),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6}),
        ("smollm3", {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"] * 2}),
        ("gpt_oss", {}),  # sinks
        ("deepseek_v3", {}),  # latent attention, and experts that transformers merges as it loads them
    ],
)
def test_it_matches_transformers(make_llm, tmp_path, log_lines, model_type, entries):
    folder = shrunk_checkpoint(model_type, tmp_path, **entries)
    llm = make_llm(folder, model_impl="transformers" if model_type == "gpt_oss" else "auto", **CHUNKED)
    assert any("transformers' own layers" in line for line in log_lines)
    assert worst_error(llm, eager(folder)) < TOLERANCE
    assert_greedy(eager(folder), llm.generate(random_prompts([40, 3, 9]), GREEDY))  # with no logprobs, a GPU records
    if model_type not in ("gpt_oss", "deepseek_v3"):
        assert not any("cannot be captured" in line for line in log_lines)


@pytest.mark.parametrize("model_type", ["gemma2", "olmoe"])
def test_in_16_bits_it_errs_as_little_as_transformers(make_llm, tmp_path, model_type):
    folder = shrunk_checkpoint(model_type, tmp_path)
    llm, prompts = make_llm(folder, dtype="bfloat16"), random_prompts([5, 60, 30])
    assert_errs_as_little(llm, eager(folder), eager(folder, torch.bfloat16), prompts, factor=2, max_tokens=8)
    assert len(llm.generate(prompts, GREEDY)[0].outputs[0].token_ids) == GREEDY.max_tokens


def test_quantised_on_load_or_as_stored(make_llm, olmo2, tmp_path):
    assert TOLERANCE < worst_error(make_llm(olmo2, quantization="int8"), eager(olmo2)) < 0.3
    quantised, plain = fp8_in_blocks(olmo2, load_file(olmo2 / "model.safetensors"), tmp_path)
    assert worst_error(make_llm(quantised), eager(plain)) < 0.3


def test_adapters_by_request_and_as_the_model(make_llm, olmo2, tmp_path):
    oracle = write_adapter(olmo2, tmp_path)
    llm = make_llm(olmo2, enable_lora=True, **CHUNKED)
    assert worst_error(llm, oracle, lora_request=LoRARequest("mine", 1, str(tmp_path))) < TOLERANCE
    assert worst_error(llm, eager(olmo2)) < TOLERANCE
    assert worst_error(make_llm(tmp_path), oracle) < TOLERANCE


def test_as_target_and_as_draft_model(make_llm, olmo2, tmp_path):
    folder = shrunk_checkpoint("gemma2", tmp_path)
    llm = make_llm(folder, speculative_config={"model": str(olmo2), "num_speculative_tokens": 2})
    assert_greedy(eager(folder), llm.generate(random_prompts([30, 4]), GREEDY))


@pytest.mark.slow
def test_in_the_engines_own_process(olmo2, device):
    async def last_output():
        return [output async for output in engine.generate(random_prompts([9])[0], GREEDY, "one")][-1:]

    small = {"max_num_seqs": 2, "max_model_len": 48, "dtype": "float32", "skip_tokenizer_init": True}
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=str(olmo2), device=device, **small))
    try:
        assert_greedy(eager(olmo2), asyncio.run(last_output()))
    finally:
        engine.shutdown()


def test_rotary_overrides_keep_the_rest_and_bound_the_context(make_llm, tmp_path, log_lines):
    rotary = {"rope_type": "default", "rope_theta": 50.0}
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256}
    plain = shrunk_checkpoint("olmo2", tmp_path / "plain", rope_parameters=rotary)
    scaled = shrunk_checkpoint("olmo2", tmp_path / "scaled", rope_parameters=rotary | yarn)
    llm = make_llm(plain, hf_overrides={"rope_scaling": yarn, "rms_nrom_eps": 1.0}, max_model_len=512)
    assert worst_error(llm, eager(scaled)) < TOLERANCE
    assert [line for line in log_lines if "no effect" in line and "rms_nrom_eps" not in line] == []
    assert any("rms_nrom_eps" in line for line in log_lines)
    with pytest.raises(ValidationError, match="context of 256 tokens"):
        make_llm(plain, rope_scaling={"rope_type": "dynamic", "factor": 2.0}, max_model_len=512)


@pytest.mark.parametrize(
    ("model_type", "entries", "reason"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "'conv'"),
        ("llama4_text", {}, "chunked_attention"),
        ("recurrent_gemma", {"lru_width": 64}, "(recurrent|linear_attention)"),
        ("bloom", {}, "ALiBi"),
        ("xglm", {}, "AttentionInterface"),
        ("doge", {}, "mask or a bias"),
        ("bart", {}, "position_ids"),
        ("camembert", {}, "positions from 0"),
    ],
)
def test_what_our_attention_cannot_do_is_refused_by_name(make_llm, tmp_path, model_type, entries, reason):
    with pytest.raises(ModelError, match=f"'{model_type}' cannot run.*{reason}"):
        make_llm(shrunk_checkpoint(model_type, tmp_path, **entries))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_impl": "vllm"}, "'olmo2'.* not supported without transformers"),
        ({"runner": "pooling"}, "'olmo2'.* not supported for pooling"),
        ({"runner": "pooling", "model_impl": "transformers"}, "cannot pool"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size is not supported for 'olmo2'"),
        ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is not supported for 'olmo2'"),
        ({"deterministic": True}, "deterministic is not supported for 'olmo2'"),
        ({"hf_overrides": {"architectures": ["EagleOlmo2ForCausalLM"]}}, "EagleOlmo2ForCausalLM"),
        ({"hf_overrides": {"model_type": "unheard_of"}}, "'unheard_of' is known neither"),
    ],
)
def test_what_it_cannot_be_combined_with(olmo2, options, message):
    with pytest.raises(ValueError, match=message):
        resolve(EngineArgs(str(olmo2), skip_tokenizer_init=True, **options))


@pytest.mark.parametrize(("change", "message"), [("lose", "lack"), ("add", "no place for")])
def test_no_tensor_may_be_missing_or_left_over(make_llm, tmp_path, change, message):
    path = shrunk_checkpoint("olmo2", tmp_path) / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    norm = tensors.pop("model.norm.weight")
    save_file(tensors if change == "lose" else tensors | {"model.norm.weight": norm, "extra": norm.clone()}, path)
    with pytest.raises(ModelError, match=message):
        make_llm(tmp_path)


def test_the_error_names_the_extra(olmo2, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.raises(ModelError, match=r"5\.17 or later, and 4\.57\.1"):
        resolve(EngineArgs(str(olmo2)))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match=r"pip install 'tokenmill\[transformers\]'"):
        resolve(EngineArgs(str(olmo2)))


def test_a_native_model_starts_without_transformers(tiny_llama):
    start = f"from tokenmill import LLM; LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, device='cpu')"
    assert "transformers" not in modules_after(start)


REMOTE_CODE = """
import pathlib
from transformers import Olmo2Config, Olmo2ForCausalLM

pathlib.Path({witness!r}).touch()


class HomemadeConfig(Olmo2Config):
    model_type = "homemade"


class HomemadeForCausalLM(Olmo2ForCausalLM):
    config_class = HomemadeConfig

    def __init__(self, config):
        super().__init__(config)
        {change}
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Writes OLMo 2's weights, with code of their own that touches tmp_path / "imported"."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(change="pass"):
        folder = shrunk_checkpoint("olmo2", tmp_path / tmp_path.name)
        (folder / "homemade.py").write_text(REMOTE_CODE.format(witness=str(tmp_path / "imported"), change=change))
        auto_map = {"AutoConfig": "homemade.HomemadeConfig", "AutoModelForCausalLM": "homemade.HomemadeForCausalLM"}
        entries = {"model_type": "homemade", "architectures": ["HomemadeForCausalLM"], "auto_map": auto_map}
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | entries))
        return folder

    return write


def test_remote_code_runs_only_when_trusted(make_llm, remote, olmo2, tmp_path):
    folder = remote()
    with pytest.raises(ModelError, match="trust_remote_code=True"):
        make_llm(folder)
    make_llm(folder, hf_overrides={"model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"]})
    assert not (tmp_path / "imported").exists()
    assert worst_error(make_llm(folder, trust_remote_code=True), eager(olmo2)) < TOLERANCE
    assert (tmp_path / "imported").exists()


def test_code_is_fetched_only_when_trusted_and_at_its_revision(remote, tmp_path, monkeypatch):
    def start(**options):
        return resolve(EngineArgs(REPOSITORY, skip_tokenizer_init=True, **options))

    with serving({path.name: path.read_bytes() for path in remote().iterdir()}, tmp_path / "hub", monkeypatch) as hub:
        with pytest.raises(ModelError, match="trust_remote_code=True"):
            start()
        with pytest.raises(ModelError, match="no-such-tag"):
            start(trust_remote_code=True, code_revision="no-such-tag")
        assert "homemade.py" not in hub.downloads
        start(trust_remote_code=True, code_revision=COMMIT)
    assert "homemade.py" in hub.downloads


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("hook", "reason"),
    [
        ("y + 0.2 * y.roll(1, 1)", "outside attention"),
        ("y * (1 if config._attn_implementation == 'eager' else -1)", "differ from its own eager"),
    ],
)
def test_the_check_at_start_finds_what_no_list_could(make_llm, remote, hook, reason, dtype):
    folder = remote(f"self.model.layers[1].register_forward_hook(lambda module, x, y: {hook})")
    with pytest.raises(ModelError, match=f"'homemade' cannot run.*{reason}"):
        make_llm(folder, trust_remote_code=True, dtype=dtype)


def test_layers_that_wait_for_the_device_run_uncaptured(make_llm, remote, olmo2, device, log_lines):
    folder = remote("self.model.norm.register_forward_hook(lambda module, x, y: y + 0 * float(y[0, 0, 0]))")
    llm = make_llm(folder, trust_remote_code=True)
    assert any("cannot be captured" in line for line in log_lines) == (device == "cuda")
    assert_greedy(eager(olmo2), llm.generate(random_prompts([7]), GREEDY))
