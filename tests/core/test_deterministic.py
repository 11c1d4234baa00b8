"""With deterministic=True, a request's tokens and logprobs do not depend on how they came to be computed."""

import pytest

from tests.adapters import write_adapter
from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tokenmill import LLM, SamplingParams
from tokenmill.errors import DeviceError
from tokenmill.kernels.cpu import library
from tokenmill.lora.request import LoRARequest

WIDE = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 2048, "max_position_embeddings": 1024}
PARAMS = [
    SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logprobs=3),
    SamplingParams(top_p=0.9, seed=3, max_tokens=40, ignore_eos=True, logprobs=3, frequency_penalty=0.3),
]


@pytest.fixture(scope="module")
def wide_llama(tmp_path_factory):
    return tiny_checkpoint("llama", tmp_path_factory.mktemp("wide"), **WIDE)


def results(outputs):
    return [(output.outputs[0].token_ids, output.outputs[0].logprobs) for output in outputs]


def check_invariance(make_llm, folder, adapter=None, **options):
    options = {"deterministic": True, "dtype": "bfloat16", "max_num_seqs": 150} | options
    prompts, others = random_prompts([500, 70]), random_prompts([*range(1, 141), 900], seed=1)
    other_params = [SamplingParams(max_tokens=1 + index % 47, ignore_eos=True) for index in range(len(others))]
    llm = make_llm(folder, **options)

    def generate(llm, prompts, params, adapters=None):
        return llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)

    def among_others(llm):
        adapters = adapter and [adapter] * len(others) + [None] * len(prompts)
        return generate(llm, others + prompts, other_params + PARAMS, adapters)[len(others) :]

    alone = [generate(llm, prompt, params)[0] for prompt, params in zip(prompts, PARAMS, strict=True)]
    cached = generate(llm, prompts, PARAMS)
    assert [output.num_cached_tokens for output in cached] == [496, 64]
    llm.reset_prefix_cache()
    assert results(alone) == results(cached) == results(among_others(llm))

    # What was decoded token by token is now part of a prompt.
    llm.reset_prefix_cache()
    token_ids, logprobs = results(alone)[0]
    (resumed,) = generate(llm, {"prompt_token_ids": [*prompts[0]["prompt_token_ids"], *token_ids[:30]]}, PARAMS[0])
    assert list(resumed.outputs[0].logprobs)[:10] == list(logprobs)[30:]

    crowded = make_llm(folder, **options, max_num_batched_tokens=173, num_gpu_blocks_override=150)
    assert results(alone) == results(among_others(crowded))
    assert crowded._local._engine.scheduler.num_preemptions > 0
    return alone


def test_batches_chunks_cache_hits_and_preemption_change_no_bit(make_llm, wide_llama):
    outputs = check_invariance(make_llm, wide_llama)
    assert errors_against(load_oracle(wide_llama), outputs).mean() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize(
    "options",
    [{"quantization": "int4"}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}, {"dtype": "float32"}],
    ids=["int4", "fp8", "float32"],
)
def test_nor_with_other_types(make_llm, wide_llama, options):
    check_invariance(make_llm, wide_llama, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_nor_on_a_card_without_the_cuda_kernels(make_llm, wide_llama, pose_as):
    pose_as(capability=80, recent_stack=False)
    check_invariance(make_llm, wide_llama)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_nor_do_the_adapters_of_other_requests(make_llm, wide_llama, tmp_path):
    write_adapter(wide_llama, tmp_path)
    check_invariance(make_llm, wide_llama, LoRARequest("other", 1, str(tmp_path)), enable_lora=True)


def test_it_is_refused_where_only_torch_could_run(tiny_llama, monkeypatch):
    monkeypatch.setattr(library, "runnable_variants", lambda: [])
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(DeviceError, match="deterministic=True needs Tokenmill's own kernels"):
        LLM(tiny_llama, device="cpu", skip_tokenizer_init=True)
