"""Adapters chosen by each request, against PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import write_adapter
from tests.checkpoints import FAMILIES, MIXTURES, VOCAB_SIZE, tiny_checkpoint, write_checkpoint
from tests.core.oracle import all_tokens, errors_against, load_oracle, oracle_logits, random_prompts
from tests.core.quantised_twins import mixture_from_fixture
from tests.core.test_adapter_as_model import dequantised_copy
from tokenmill import SamplingParams
from tokenmill.errors import ModelError, ValidationError
from tokenmill.lora.request import LoRARequest

SCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3, prompt_logprobs=2)
PLAIN = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)  # so that the body and the head are recorded
KINDS = {
    "plain": {},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 19}, "alpha_pattern": {"up_proj": 3}},
    "dora": {"use_dora": True},
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    "dora_vocabulary": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "up_proj"]},
}


class Tuned:
    """An adapter's request and its oracle. With no settings, the base model."""

    def __init__(self, base, folder=None, **settings):
        self.oracle = load_oracle(base) if folder is None else write_adapter(base, folder, **settings)
        self.request = folder and LoRARequest(folder.name, 1, str(folder))


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """On a busy machine, the oracle's small products spend their time waiting for each other's threads."""
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(usual)


@pytest.fixture(scope="module")
def tuned(tiny_llama, tmp_path_factory):
    kinds = enumerate(KINDS.items())
    adapters = {name: Tuned(tiny_llama, tmp_path_factory.mktemp(name), seed=n, **kind) for n, (name, kind) in kinds}
    return adapters | {"none": Tuned(tiny_llama)}


def generate(llm, choices, params=SCORED, prompts=None):
    prompts = prompts or random_prompts([5 + 7 * index % 40 for index in range(len(choices))])
    return llm.generate(prompts, params, lora_request=[each.request for each in choices], use_tqdm=False)


def assert_match(choices, outputs, tolerance=1e-3):
    for choice, output in zip(choices, outputs, strict=True):
        assert output.lora_request is choice.request
        if output.outputs[0].logprobs:
            assert errors_against(choice.oracle, [output]).max() < tolerance
        logits = oracle_logits(choice.oracle, all_tokens(output))[len(output.prompt_token_ids) - 1 : -1]
        drawn = logits.gather(1, torch.tensor(output.outputs[0].token_ids)[:, None])
        assert (logits.amax(dim=1, keepdim=True) - drawn).max() < tolerance


def engine_of(llm):
    return llm._local._engine


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 5},
        {"max_loras": 2, "max_num_batched_tokens": 13, "async_scheduling": True},
        {"max_loras": 3, "num_gpu_blocks_override": 5, "max_model_len": 64, "async_scheduling": True},
    ],
    ids=["one batch", "odd chunks and few slots", "preemption"],
)
def test_mixed_adapters_match_peft(make_llm, tiny_llama, tuned, options):
    llm = make_llm(tiny_llama, enable_lora=True, max_lora_rank=19, **options)
    choices = [*tuned.values()] * 2
    for params in (PLAIN, SCORED):
        assert_match(choices, generate(llm, choices, params))
    assert (engine_of(llm).scheduler.num_preemptions > 0) == ("num_gpu_blocks_override" in options)
    assert len(engine_of(llm).adapters._kept) <= options["max_loras"] + 2


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama", "qwen2", "mistral", "mixtral"} | {"gemma3"}))
def test_each_family_takes_dora_on_every_layer(make_llm, family, tmp_path):
    shape = {"opt": {"word_embed_proj_dim": 48}, "qwen3": {"tie_word_embeddings": True}}.get(family, {})
    base = tiny_checkpoint(family, tmp_path / "base", **shape)
    vocabulary = ["wte" if family == "gpt2" else "embed_tokens", "lm_head"]
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"] if family in MIXTURES else "all-linear"
    if family == "qwen3_5_moe_text":
        layers = r".*(_attn\..*proj.*|shared_expert\..*_proj|shared_expert_gate)"
    choices = [
        Tuned(base, tmp_path / "layers", use_dora=True, target_modules=layers),
        Tuned(base, tmp_path / "vocabulary", use_dora=True, target_modules=vocabulary),
        Tuned(base),
    ]
    assert_match(choices, generate(make_llm(base, enable_lora=True, max_loras=2), choices))


@pytest.mark.parametrize("module", ["block_sparse_moe.gate", "block_sparse_moe.experts.1.w3"])
def test_an_adapter_on_a_router_or_an_expert_is_merged_or_refused(make_llm, tmp_path, module):
    """PEFT wrote these while transformers still had a module for each."""
    base, twin = mixture_from_fixture("awq", tmp_path)
    tensors, module = load_file(twin / "model.safetensors"), f"model.layers.0.{module}"
    (outputs, inputs), generator = tensors[f"{module}.weight"].shape, torch.Generator().manual_seed(0)
    down, up = (0.3 * torch.randn(shape, generator=generator) for shape in ((2, inputs), (outputs, 2)))
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    factors = {f"base_model.model.{module}.lora_{name}.weight": each for name, each in (("A", down), ("B", up))}
    save_file(factors, adapter / "adapter_model.safetensors")
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"] + up @ down
    merged = load_oracle(write_checkpoint(tmp_path / "merged", load_oracle(twin).config, tensors))

    prompts = random_prompts([20], 32)
    outputs = make_llm(adapter, base_model=str(twin)).generate(prompts, SCORED, use_tqdm=False)
    assert errors_against(merged, outputs).max() < 1e-3 < errors_against(load_oracle(twin), outputs).max()
    with pytest.raises(ModelError, match=f"{module}.*an expert or a router"):
        make_llm(twin, enable_lora=True).generate(prompts, lora_request=LoRARequest("a", 1, str(adapter)))
    if "experts" in module:
        with pytest.raises(ModelError, match=f"{module}.*an expert or a router"):
            make_llm(adapter, base_model=str(base))


def test_an_adapter_on_the_tensors_that_hold_all_experts_is_refused(make_llm, tmp_path):
    base = tiny_checkpoint("qwen3_moe", tmp_path / "base")
    write_adapter(base, tmp_path / "adapter", target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(ModelError, match="target_parameters"):
        make_llm(tmp_path / "adapter")


def test_a_large_step_matches_peft(make_llm, tiny_llama, tuned):
    choices = [tuned[name] for name in ("plain", "none", "vocabulary")] * 2
    llm = make_llm(tiny_llama, enable_lora=True, max_loras=2)
    assert_match(choices, generate(llm, choices, prompts=random_prompts([200] * 6)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_lose_little_more_than_in_peft(make_llm, device, tiny_llama, tuned, dtype):
    import peft

    choice = tuned["plain"]
    outputs = generate(make_llm(tiny_llama, enable_lora=True, dtype=dtype), [choice] * 6)
    narrow = peft.PeftModel.from_pretrained(load_oracle(tiny_llama, getattr(torch, dtype)), choice.request.lora_path)
    narrow.to(device)

    def peft_errors(output):
        tokens = all_tokens(output)
        exact, rounded = (oracle_logits(model, tokens).log_softmax(-1) for model in (choice.oracle, narrow))
        positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
        return [(exact - rounded)[row, token].abs() for row, entries in enumerate(positions) for token in entries]

    theirs = torch.tensor([error for output in outputs for error in peft_errors(output)])
    assert errors_against(choice.oracle, outputs).mean() <= 1.5 * theirs.mean()


def test_adapters_apply_to_a_quantised_base(make_llm, tiny_llama, tuned):
    llm = make_llm(tiny_llama, enable_lora=True, max_loras=3, quantization="int8")
    choices = [tuned[name] for name in ("none", "plain", "dora", "dora_vocabulary")]
    outputs = generate(llm, choices, prompts=random_prompts([40]) * 4)
    rounding, *errors = (errors_against(each.oracle, [out]).mean() for each, out in zip(choices, outputs, strict=True))
    assert rounding > 1e-4 and max(errors) < 2.5 * rounding


def test_a_quantised_checkpoint_takes_dora_from_requests_or_as_the_model_but_not_both(make_llm, tmp_path):
    base = Path(__file__).parent.parent / "weights/fixtures/gptqmodel-v2-ordered"
    plain = dequantised_copy(base, tmp_path / "plain")
    choices = [Tuned(plain, tmp_path / "dora", use_dora=True), Tuned(plain)]
    prompts = random_prompts([9, 20], vocab_size=choices[1].oracle.config.vocab_size)
    assert_match(choices, generate(make_llm(base, enable_lora=True), choices, prompts=prompts), tolerance=0.02)
    with pytest.raises(ValidationError, match="enable_lora cannot add"):
        make_llm(tmp_path / "dora", base_model=base, enable_lora=True)


def test_dora_is_refused_once_the_bases_files_have_changed(make_llm, tiny_llama, tuned, tmp_path):
    llm = make_llm(shutil.copytree(tiny_llama, tmp_path / "base"), enable_lora=True)
    (tmp_path / "base/model.safetensors").unlink()
    assert_match([tuned["plain"]], generate(llm, [tuned["plain"]]))
    with pytest.raises(ModelError, match="have changed since they were loaded"):
        generate(llm, [tuned["dora"]])


def test_requests_add_to_an_adapter_that_is_the_model(make_llm, tiny_llama, tmp_path):
    write_adapter(tiny_llama, tmp_path / "first").merge_and_unload().save_pretrained(tmp_path / "merged")
    choices = [Tuned(tmp_path / "merged", tmp_path / "second", seed=1, use_dora=True), Tuned(tmp_path / "merged")]
    assert_match(choices, generate(make_llm(tmp_path / "first", enable_lora=True), choices))


def test_the_prefix_cache_knows_an_adapter_by_its_content(make_llm, tiny_llama, tmp_path):
    llm, prompts = make_llm(tiny_llama, enable_lora=True), random_prompts([40])

    def num_cached(choice):
        outputs = generate(llm, [choice], SamplingParams(temperature=0, max_tokens=3, logprobs=3), prompts)
        assert_match([choice], outputs)
        return outputs[0].num_cached_tokens

    first = Tuned(tiny_llama, tmp_path / "a")
    assert [num_cached(each) for each in (Tuned(tiny_llama), first, first)] == [0, 0, 32]
    first.request = LoRARequest("copy", 2, shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert num_cached(first) == 32
    assert num_cached(Tuned(tiny_llama, tmp_path / "a", seed=1)) == 0


def test_files_that_change_under_a_call_never_change_its_weights(make_llm, tiny_llama, tuned, tmp_path, log_lines):
    """The first is running when its files change, and the second is waiting, out of the host's memory."""
    llm = make_llm(tiny_llama, enable_lora=True)
    choices = [*(Tuned(tiny_llama, tmp_path / name, seed=seed) for seed, name in enumerate("ab", 7)), tuned["dora"]]
    engine, step = engine_of(llm), engine_of(llm).step

    def step_then_overwrite():
        updates, engine.step = step(), step
        for name in "ab":
            shutil.copytree(tuned["plain"].request.lora_path, tmp_path / name, dirs_exist_ok=True)
        return updates

    engine.step = step_then_overwrite
    first, second, third = generate(llm, choices)
    assert_match(choices[::2], [first, third])
    assert (second.outputs[0].finish_reason, second.outputs[0].token_ids) == ("error", [])
    assert any("raise max_cpu_loras" in line for line in log_lines)


def edited(change):
    def edit(folder):
        save_file(change(load_file(folder / "adapter_model.safetensors")), folder / "adapter_model.safetensors")

    return edit


REFUSALS = [
    ({"r": 17}, None, "rank 17 .*max_lora_rank=17"),
    ({"modules_to_save": ["lm_head"]}, None, "'lm_head.weight'.*pass it as the model"),
    ({"modules_to_save": ["norm"], "target_modules": ["q_proj"]}, None, "norm.weight'.*pass it as the model"),
    ({"lora_bias": True}, None, "lora_bias.*pass it as the model"),
    ({"vocab_size": VOCAB_SIZE + 2, "target_modules": ["embed_tokens"]}, None, "resizes.*pass it as the model"),
    ({}, edited(lambda old: {k.replace("layers.1", "layers.7"): v for k, v in old.items()}), "layers.7.*no layer"),
    ({}, edited(lambda old: {k: v[:-1] if "o_proj.lora_B" in k else v for k, v in old.items()}), "o_proj.*shape"),
    ({}, lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"short"), "corrupt"),
]


def test_what_cannot_be_applied_whole_is_refused_by_name(make_llm, tiny_llama, tuned, tmp_path):
    llm = make_llm(tiny_llama, enable_lora=True)
    for number, (settings, damage, message) in enumerate(REFUSALS):
        bad = Tuned(tiny_llama, tmp_path / str(number), **settings)
        if damage:
            damage(tmp_path / str(number))
        with pytest.raises(ModelError, match=message):
            generate(llm, [tuned["plain"], bad])
        assert not engine_of(llm).has_work
    assert_match([tuned["plain"]], generate(llm, [tuned["plain"]]))
