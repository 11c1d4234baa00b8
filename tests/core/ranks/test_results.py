"""Every arrangement of ranks gives what one rank gives, and what transformers and PEFT give."""

import pytest

from tests.adapters import write_adapter
from tests.checkpoints import GEMMA4_EXPERTS, VOCAB_SIZE, tiny_checkpoint, tiny_model, write_checkpoint
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tests.core.quantised_twins import mixture_from_fixture, mxfp4
from tests.core.ranks import sabotage
from tests.core.test_adapter_as_model import dequantised_copy
from tests.core.test_adapters import KINDS, SCORED, Tuned, assert_match, generate
from tests.core.test_structured import mixed_batch, replies, worded_checkpoint
from tests.multi_token import WithHead
from tests.weights.quantised_checkpoints import FIXTURES, NAMES
from tokenmill import SamplingParams
from tokenmill.errors import ModelError
from tokenmill.lora.request import LoRARequest
from tokenmill.sampling_params import StructuredOutputsParams

GREEDY = {"temperature": 0, "max_tokens": 10, "ignore_eos": True}
REQUESTS = [
    SamplingParams(**GREEDY, logprobs=3, prompt_logprobs=2),
    SamplingParams(**GREEDY),
    SamplingParams(max_tokens=14, seed=1, top_p=0.9, n=2),
    SamplingParams(**GREEDY, repetition_penalty=1.5, logit_bias={7: 2.0}, logprobs=0),
    SamplingParams(**GREEDY | {"max_tokens": 3}),
]
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}


def run(llm, vocab_size=300):
    return llm.generate(random_prompts([45, 3, 20, 17, 1], vocab_size), REQUESTS, use_tqdm=False)


def assert_same(outputs, expected, tolerance=1e-3):
    def tokens(results):
        return [choice.token_ids for output in results for choice in output.outputs]

    def logprobs(results):
        positions = [at for out in results for at in [*(out.prompt_logprobs or ()), *(out.outputs[0].logprobs or ())]]
        return [entry.logprob for at in positions if at for _, entry in sorted(at.items())]

    assert tokens(outputs) == tokens(expected)
    assert logprobs(outputs) == pytest.approx(logprobs(expected), abs=tolerance)


@pytest.mark.parametrize(
    ("family", "overrides", "shards", "stages"),
    [
        ("llama", {}, 2, 1),
        ("llama", HEADS, 4, 1),  # each key head is on two ranks
        ("llama", HEADS | {"tie_word_embeddings": True}, 1, 3),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, 2, 2),
        ("qwen2", {}, 2, 1),
        ("qwen3", {}, 2, 2),
        ("phi", {}, 2, 2),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 48}, 2, 2),
        ("gpt2", {}, 3, 2),
        ("phi3", {}, 2, 1),
        ("gemma3", {}, 2, 1),
        ("qwen3_moe", {"mlp_only_layers": [0]}, 2, 2),
        ("gpt_oss", {}, 2, 2),
        ("qwen3_5_moe_text", {}, 2, 2),
        ("gemma4_text", {}, 2, 1),
        ("gemma4_text", GEMMA4_EXPERTS, 2, 2),  # the one key head of its full layer is on both shards
    ],
)
def test_float32_matches_one_rank_and_transformers(make_llm, make_ranks, tmp_path, family, overrides, shards, stages):
    folder = tiny_checkpoint(family, tmp_path, **overrides)
    outputs = run(make_ranks(folder, shards, stages, max_num_batched_tokens=32))
    assert_same(outputs, run(make_llm(folder)))
    assert errors_against(load_oracle(folder), outputs[:1]).max() < 1e-3


@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2)])
def test_preemption_and_overlapping_plans(make_llm, make_ranks, tiny_llama, shards, stages):
    llm = make_ranks(tiny_llama, shards, stages, num_gpu_blocks_override=6, max_model_len=80, async_scheduling=True)
    prompts, params = random_prompts([14, 15, 9, 12, 13]), SamplingParams(max_tokens=40, seed=3, ignore_eos=True)
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert llm._local._engine.scheduler.num_preemptions > 0
    assert_same(outputs, make_llm(tiny_llama).generate(prompts, params, use_tqdm=False))


@pytest.mark.parametrize("name", NAMES)
def test_stored_formats(make_llm, make_ranks, name):
    """In groups of 32, these tiny shards have one group to a row, whose scale is then kept in 32 bits and not in 16."""
    folder = FIXTURES / name
    vocab_size = (alone := make_llm(folder))._local.config.model.vocab_size
    tolerance = 3e-3 if name in ("ct-ordered", "fp8-blocks") else 1e-3
    assert_same(run(make_ranks(folder, 2), vocab_size), run(alone, vocab_size), tolerance)


@pytest.mark.parametrize("quantization", ["int4", "int8", "fp8"])
def test_quantising_on_load_gives_the_same_weights(make_llm, make_ranks, tmp_path, quantization):
    folder = tiny_checkpoint("llama", tmp_path, hidden_size=256, tie_word_embeddings=True, **HEADS)
    outputs = run(make_ranks(folder, 2, 2, quantization=quantization))
    assert_same(outputs, run(make_llm(folder, quantization=quantization)))


@pytest.mark.parametrize("name", ["mxfp4", "autogptq-4-ordered", "on load"])
def test_quantised_experts(make_llm, make_ranks, tmp_path, name):
    options = {"quantization": "int4"} if name == "on load" else {}
    if name == "on load":  # transformers 5's tensors, whose gates and values a shard must pick apart
        model = tiny_model("mixtral", hidden_size=192)
        folder = write_checkpoint(tmp_path, model.config, model.state_dict())
    else:
        folder, _ = mxfp4(tmp_path, intermediate_size=128) if name == "mxfp4" else mixture_from_fixture(name, tmp_path)
    assert_same(run(make_ranks(folder, 2, **options), 32), run(make_llm(folder, **options), 32))


def test_dummy_weights_are_the_same_too(make_llm, make_ranks, tiny_llama):
    assert_same(run(make_ranks(tiny_llama, 2, 2, load_format="dummy")), run(make_llm(tiny_llama, load_format="dummy")))


def test_adapters_match_peft_though_they_are_evicted(make_ranks, tiny_llama, tmp_path):
    kinds = enumerate(KINDS.items())
    choices = [Tuned(tiny_llama, tmp_path / name, seed=n, **kind) for n, (name, kind) in kinds] + [Tuned(tiny_llama)]
    llm = make_ranks(tiny_llama, 2, 2, enable_lora=True, max_loras=2, max_lora_rank=32)
    assert_match(choices * 2, generate(llm, choices * 2))

    write_adapter(tiny_llama, tmp_path / "large", r=64)
    with pytest.raises(ModelError, match="above max_lora_rank=32"):
        llm.generate(random_prompts([3]), lora_request=LoRARequest("large", 9, str(tmp_path / "large")))
    assert_match(choices[:2], generate(llm, choices[:2]))


@pytest.mark.parametrize(("family", "shards"), [("gpt2", 3), ("phi3", 2), ("qwen3_5_text", 2)])
def test_an_adapter_for_stacked_projections(make_ranks, tmp_path, family, shards):
    base = tiny_checkpoint(family, tmp_path / "base")
    choices = [Tuned(base, tmp_path / "adapter", use_dora=True)]
    assert_match(choices, generate(make_ranks(base, shards, enable_lora=True), choices))


def test_an_adapter_as_the_model_is_merged(make_ranks, tiny_llama, tmp_path):
    settings = {"use_dora": True, "modules_to_save": ["embed_tokens", "lm_head"], "vocab_size": VOCAB_SIZE + 5}
    oracle = write_adapter(tiny_llama, tmp_path, **settings)
    outputs = make_ranks(tmp_path, 2, 2).generate(random_prompts([9, 30]), SCORED, use_tqdm=False)
    assert errors_against(oracle, outputs).max() < 1e-3


@pytest.mark.parametrize("name", ["awq", "gptqmodel-v2-ordered"])
def test_an_adapter_on_a_quantised_base(make_llm, make_ranks, tmp_path, name):
    write_adapter(dequantised_copy(FIXTURES / name, tmp_path / "dense"), tmp_path / "adapter", use_dora=True)
    options = {"base_model": str(FIXTURES / name)}
    vocab_size = (alone := make_llm(tmp_path / "adapter", **options))._local.config.model.vocab_size
    assert_same(run(make_ranks(tmp_path / "adapter", 2, **options), vocab_size), run(alone, vocab_size))


@pytest.mark.parametrize(("method", "shards", "stages"), [("draft_model", 2, 1), ("ngram", 2, 2)])
def test_speculation(make_llm, make_ranks, tiny_llama, method, shards, stages):
    config = {"method": method, "num_speculative_tokens": 3}
    config |= {"prompt_lookup_min": 1} if method == "ngram" else {"model": str(tiny_llama)}
    llm, alone = make_ranks(tiny_llama, shards, stages, speculative_config=config), make_llm(tiny_llama)
    assert_same(run(llm), run(alone))
    repeating = [{"prompt_token_ids": [5, 6, 7] * 9}], SamplingParams(**GREEDY, allowed_token_ids=[5])
    assert_same(llm.generate(*repeating), alone.generate(*repeating))
    assert llm._local._engine.scheduler.load().drafts.num_accepted > 0


def test_a_multi_token_head_is_sharded_too(make_llm, make_ranks, tmp_path):
    folder = WithHead("qwen3_5_text", tmp_path, often_right=True).folder
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}, "async_scheduling": False}
    llm, alone = make_ranks(folder, 2, **drafting), make_llm(folder, **drafting)
    assert_same(run(llm), run(alone))
    counts, expected = (each._local._engine.scheduler.load().drafts for each in (llm, alone))
    assert counts == expected and counts.num_accepted > 0


@pytest.mark.parametrize(("shards", "stages", "drafts"), [(2, 1, 3), (2, 2, 0)])
def test_constraints(make_llm, make_ranks, tmp_path, shards, stages, drafts):
    folder, options = worded_checkpoint(tmp_path), {"skip_tokenizer_init": False, "async_scheduling": True}
    drafting = {"speculative_config": {"model": str(folder), "num_speculative_tokens": drafts} if drafts else None}
    llm, alone = make_ranks(folder, shards, stages, **options, **drafting), make_llm(folder, **options)
    assert mixed_batch(llm) == mixed_batch(alone)
    form = StructuredOutputsParams(regex="[^x]{30}")
    assert replies(llm, form, n=1)[0].text == replies(alone, form, n=1)[0].text


def test_a_result_does_not_depend_on_the_batch(make_ranks, tmp_path):
    llm = make_ranks(tiny_checkpoint("llama", tmp_path, **HEADS), 4, dtype="bfloat16", deterministic=True)
    together = run(llm)
    llm.reset_prefix_cache()
    assert_same(llm.generate(random_prompts([45]), REQUESTS[0], use_tqdm=False), together[:1], tolerance=0)


def test_inputs_for_each_layer_are_refused_in_a_pipeline(make_ranks, tmp_path):
    with pytest.raises(ValueError, match="per-layer inputs cannot run in a pipeline"):
        make_ranks(tiny_checkpoint("gemma4_text", tmp_path, num_kv_shared_layers=0), 1, 2)


def test_a_tensor_that_no_stage_has_a_place_for_is_refused(make_ranks, tmp_path):
    folder = tiny_checkpoint("llama", tmp_path, num_hidden_layers=3)
    with pytest.raises(ModelError, match=r"Rank \d .*no place for, such as 'model.layers.2"):
        make_ranks(folder, 1, 2, hf_overrides={"num_hidden_layers": 2})


@pytest.mark.parametrize("device", ["cpu"])
def test_steps_that_replay_wrongly_run_unrecorded(make_llm, make_ranks, ranks, tiny_llama, log_lines):
    ranks.prepare.default_factory = lambda: sabotage.record_over_gloo
    outputs = run(make_ranks(tiny_llama, 2))
    assert sum("all run uncaptured" in line for line in log_lines) == 1
    assert_same(outputs, run(make_llm(tiny_llama)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2)])
def test_nccl_within_graphs(make_llm, make_ranks, ranks, tiny_llama, log_lines, shards, stages):
    ranks.prepare.default_factory = lambda: sabotage.pose_as_another_machine
    outputs = run(make_ranks(tiny_llama, shards, stages))
    assert any("over NCCL" in line for line in log_lines)
    assert not any("captured" in line for line in log_lines)
    assert_same(outputs, run(make_llm(tiny_llama)))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("quantization", [None, "int4", "fp8"])
def test_sixteen_bits_err_about_as_one_rank_does(make_llm, make_ranks, tmp_path, quantization):
    """These run the CUDA kernels, which float32 does not."""
    folder = tiny_checkpoint("llama", tmp_path, hidden_size=512, intermediate_size=1408, **HEADS)
    oracle, options = load_oracle(folder), {"dtype": "bfloat16", "quantization": quantization}
    params = SamplingParams(**GREEDY | {"max_tokens": 20}, logprobs=3, prompt_logprobs=3)
    errors = [
        errors_against(oracle, llm.generate(random_prompts([5, 60, 100]), params, use_tqdm=False)).mean()
        for llm in (make_ranks(folder, 2, **options), make_llm(folder, **options))
    ]
    assert errors[0] < 1.5 * errors[1]
