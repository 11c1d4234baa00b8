"""Speculation changes how many steps an answer takes, and nothing else."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from tests.adapters import write_adapter
from tests.checkpoints import VOCAB_SIZE, tiny_checkpoint, tiny_model
from tests.core.oracle import errors_against, load_oracle, oracle_logits, random_prompts
from tokenmill import LLM, SamplingParams
from tokenmill.errors import CapacityError
from tokenmill.lora.request import LoRARequest
from tokenmill.plan import Job, LogitEdits, Sampling, StepCosts
from tokenmill.v1.metrics import reader

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
FEW = [5, 6, 7]  # random weights repeat themselves only when they have little to choose from


@pytest.fixture(autouse=True)
def small_steps_need_one_thread(monkeypatch):
    """On a busy machine, several would spend their time waiting for each other."""
    monkeypatch.setenv("TOKENMILL_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def near_llama(tmp_path_factory):
    """tiny_llama with some noise, so that it often draws the same."""
    model, generator, folder = tiny_model("llama"), torch.Generator().manual_seed(1), tmp_path_factory.mktemp("draft")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.08 * parameter.std() * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=["ngram", "draft_model"])
def config(request, near_llama):
    return NGRAM if request.param == "ngram" else {"model": near_llama, "num_speculative_tokens": 3}


@pytest.fixture
def free_drafts(monkeypatch):
    """So that large batches and poor guesses are verified too."""
    monkeypatch.setattr("tokenmill.core.speculation._step_costs", lambda *_: StepCosts(100, 0, 0))
    monkeypatch.setattr("tokenmill.scheduler.speculation.backoff.LEAST_CHANCE", 0)


def results(llm, prompts, params, **options):
    outputs = llm.generate(prompts, params, use_tqdm=False, **options)
    return [(output.prompt_logprobs, output.outputs) for output in outputs]


def drafted_and_accepted(llm):
    values = {metric.name: metric.value for metric in llm.get_metrics() if isinstance(metric, reader.Counter)}
    return values["vllm:spec_decode_num_draft_tokens"], values["vllm:spec_decode_num_accepted_tokens"]


def every_kind_of_request():
    kinds = [
        {"temperature": 0},
        {"temperature": 0, "allowed_token_ids": FEW, "logprobs": 2, "prompt_logprobs": 1},
        {"temperature": 0, "max_tokens": None, "allowed_token_ids": FEW},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "n": 3, "logprobs": 0},
        {"allowed_token_ids": FEW, "frequency_penalty": 0.5, "presence_penalty": 0.3},
        {"logit_bias": dict.fromkeys(FEW, 8.0), "repetition_penalty": 1.3},
        *({"allowed_token_ids": FEW, "stop_token_ids": [7], "min_tokens": count} for count in (5, 10, 15, 20)),
        *({"allowed_token_ids": FEW, "max_tokens": count} for count in (1, 2, 3)),
    ]
    defaults = {"max_tokens": 25, "ignore_eos": True}
    params = [SamplingParams(seed=seed, **defaults | kind) for seed, kind in enumerate(kinds)]
    stem = random_prompts([20])[0]["prompt_token_ids"]
    return [{"prompt_token_ids": stem[: 20 - index % 3 * 7] + FEW * 2} for index in range(len(params))], params


@pytest.mark.parametrize(
    "options",
    [
        {"async_scheduling": False},
        {"async_scheduling": True, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 19},
        {"async_scheduling": True, "enable_prefix_caching": False, "max_num_seqs": 3},
    ],
    ids=["roomy", "preempting", "uncached"],
)
def test_every_kind_of_request_gets_the_same_bits(make_llm, tiny_llama, config, options, free_drafts):
    common = {"max_model_len": 96, "deterministic": True}
    expected = results(make_llm(tiny_llama, **common), *every_kind_of_request())
    llm = make_llm(tiny_llama, speculative_config=config, **common, **options)
    for _ in range(2):  # the second time from the prefix cache
        assert results(llm, *every_kind_of_request()) == expected
    drafted, accepted = drafted_and_accepted(llm)
    assert 50 < accepted < drafted
    assert (llm._local._engine.scheduler.num_preemptions > 0) == ("num_gpu_blocks_override" in options)


def test_a_model_that_drafts_for_itself_is_never_wrong(make_llm, tiny_llama, free_drafts):
    """So the draft side has the right cache, seeds and edits, through hits, chunks and preemptions."""
    config = {"model": str(tiny_llama), "num_speculative_tokens": 5}
    options = {"max_model_len": 96, "num_gpu_blocks_override": 12, "max_num_batched_tokens": 19}
    llm = make_llm(tiny_llama, speculative_config=config, deterministic=True, async_scheduling=True, **options)
    for _ in range(2):
        results(llm, *every_kind_of_request())
    drafted, accepted = drafted_and_accepted(llm)
    assert accepted == drafted > 100


def test_the_default_kernels_and_costs_agree_with_transformers(make_llm, tiny_llama, config):
    llm = make_llm(tiny_llama, speculative_config=config)
    params = SamplingParams(temperature=0, max_tokens=150, logprobs=2, allowed_token_ids=FEW[:2])
    assert errors_against(load_oracle(tiny_llama), llm.generate(random_prompts([3, 70]), params)).max() < 2e-3
    assert drafted_and_accepted(llm)[1] > 0


def test_samples_follow_the_targets_distribution(make_llm, tiny_llama, config, free_drafts):
    prompt, oracle, temperature, count = FEW + FEW[::-1] + FEW, load_oracle(tiny_llama), 1.5, 1500
    odds = {(): 1.0}
    for _ in range(4):  # the first token comes with the prompt, and the second and third may be drafts
        odds = {
            (*start, token_id): before * chance
            for start, before in odds.items()
            for logits in [oracle_logits(oracle, [*prompt, *start])[-1, FEW].double()]
            for token_id, chance in zip(FEW, (logits / temperature).softmax(0).tolist(), strict=True)
        }
    llm = make_llm(tiny_llama, speculative_config=config)
    params = SamplingParams(n=count, seed=0, temperature=temperature, max_tokens=4, allowed_token_ids=FEW)
    seen = Counter(tuple(each.token_ids) for each in results(llm, {"prompt_token_ids": prompt}, params)[0][1])

    common = [each for each in odds if odds[each] * count >= 5]
    observed, expected = [seen[each] for each in common], [odds[each] * count for each in common]
    if len(common) < len(odds):
        observed, expected = [*observed, count - sum(observed)], [*expected, count - sum(expected)]
    assert chisquare(observed, expected).pvalue > 0.001
    drafted, accepted = drafted_and_accepted(llm)
    assert count / 4 < accepted < drafted - 50


def test_each_request_keeps_its_adapter(make_llm, tiny_llama, config, free_drafts, tmp_path):
    write_adapter(tiny_llama, tmp_path, target_modules=["lm_head", "v_proj"])
    adapters = [LoRARequest("a", 1, str(tmp_path)), None] * 2
    recorded = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True)
    edited = SamplingParams(seed=0, logprobs=1, allowed_token_ids=FEW)
    request = random_prompts([20]) * 4, [recorded, recorded, edited, edited]
    options = {"enable_lora": True, "deterministic": True}
    llm = make_llm(tiny_llama, speculative_config=config, **options)
    expected = results(make_llm(tiny_llama, **options), *request, lora_request=adapters)
    assert results(llm, *request, lora_request=adapters) == expected
    assert expected[0] != expected[1] and drafted_and_accepted(llm)[1] > 0


def test_bad_words_are_never_completed_among_the_drafts(make_llm, tiny_llama, config, free_drafts):
    def outputs(llm):
        engine, token_ids = llm._local._engine, [[], [], []]
        for job_id, bad_words in enumerate([((5, 5),), ((5, 5, 5), (6, 5)), ((5, 5, 5, 5), (5, 6, 5, 6), (7,))]):
            edits = LogitEdits(logit_bias={5: 21, 6: 20, 7: 19}, bad_words=bad_words)
            engine.add(Job(job_id, [5, 5], 60, Sampling(temperature=1, seed=job_id, edits=edits)))
        while engine.has_work:
            for update in engine.step():
                token_ids[update.job_id] += update.token_ids
        return token_ids

    llm = make_llm(tiny_llama, speculative_config=config, deterministic=True, async_scheduling=True)
    assert outputs(llm) == outputs(make_llm(tiny_llama, deterministic=True))
    assert drafted_and_accepted(llm)[1] > 20


def test_a_draft_model_of_another_family_may_have_a_shorter_context(make_llm, tiny_llama, tmp_path, free_drafts):
    config = {"model": str(tiny_checkpoint("gpt2", tmp_path, n_positions=24)), "num_speculative_tokens": 4}
    config["enforce_eager"] = True
    prompts, params = random_prompts([5, 23, 24, 40]), SamplingParams(seed=1, max_tokens=30, allowed_token_ids=FEW)
    llm = make_llm(tiny_llama, speculative_config=config, deterministic=True)
    assert results(llm, prompts, params) == results(make_llm(tiny_llama, deterministic=True), prompts, params)
    assert drafted_and_accepted(llm)[1] > 0


def test_an_interrupt_loses_neither_answers_nor_counts(make_llm, tiny_llama, config, free_drafts, monkeypatch):
    llm = make_llm(tiny_llama, speculative_config=config, max_model_len=96, deterministic=True, async_scheduling=True)
    expected, runner = results(llm, *every_kind_of_request()), llm._local._engine.runner
    drafted, launch = drafted_and_accepted(llm)[0], runner.launch

    def interrupt(plan):
        if plan.num_drafts:
            raise KeyboardInterrupt
        return launch(plan)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner, "launch", interrupt)
        results(llm, *every_kind_of_request())
    assert drafted_and_accepted(llm)[0] == drafted
    assert results(llm, *every_kind_of_request()) == expected


def test_a_draft_model_counts_towards_the_memory(make_llm, tiny_llama, near_llama, tmp_path):
    def num_blocks(**options):
        return make_llm(tiny_llama, kv_cache_memory_bytes=2**19, **options)._local._engine.scheduler.limits.num_blocks

    assert num_blocks(spec_model=near_llama, spec_tokens=2) == num_blocks() // 2
    huge = tiny_model("llama").config
    huge.num_hidden_layers, huge.intermediate_size = 100, 2**26
    huge.save_pretrained(tmp_path)
    with pytest.raises(CapacityError, match="and its draft model"):
        make_llm(tiny_llama, spec_model=str(tmp_path), spec_tokens=2)


def test_with_dummy_weights_a_draft_model_needs_only_its_config(make_llm, tiny_llama, tmp_path):
    tiny_model("qwen3").config.save_pretrained(tmp_path)
    config = {"model": str(tmp_path), "num_speculative_tokens": 2, "quantization": "int8"}
    llm = make_llm(tiny_llama, speculative_config=config, load_format="dummy")
    ((_, (choice,)),) = results(llm, random_prompts([5]), SamplingParams(max_tokens=20, ignore_eos=True))
    assert len(choice.token_ids) == 20 and max(choice.token_ids) < VOCAB_SIZE
    assert drafted_and_accepted(llm)[0] > 0


def test_real_weights_copy_in_few_steps_and_stop_at_a_string_among_the_drafts(smollm2, device):
    text = "The mill stood at the bend of the river, and every morning its wheel began to turn before the village woke."
    prompt = f"{text}\n{text}\nThe mill stood"
    params = [SamplingParams(temperature=0, max_tokens=24, logprobs=1, stop=stop) for stop in (None, "ning its", "eel")]
    options = {"device": device, "deterministic": True, "max_model_len": 256, "max_num_seqs": 4}
    llm = LLM(smollm2, speculative_model="[ngram]", num_speculative_tokens=5, ngram_prompt_lookup_max=3, **options)
    outputs = [results(llm, prompt, each) for each in params]
    plain = LLM(smollm2, **options)
    assert outputs == [results(plain, prompt, each) for each in params]
    assert outputs[2][0][1][0].text.endswith("morning its wh")

    metrics = {metric.name.removeprefix("vllm:spec_decode_"): metric for metric in llm.get_metrics()}
    by_place = metrics["num_accepted_tokens_per_pos"]
    assert isinstance(by_place, reader.Vector) and len(by_place.values) == 5
    assert sum(by_place.values) == metrics["num_accepted_tokens"].value > 3 * metrics["num_drafts"].value
    assert plain.get_metrics() == []


def test_a_draft_model_fills_its_cache_again_after_sleep(make_llm, tiny_llama, free_drafts):
    """The prompt's one full block comes to lie where it lay before."""
    llm = make_llm(tiny_llama, speculative_config={"model": str(tiny_llama), "num_speculative_tokens": 2})
    prompts, params = random_prompts([17]), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    results(llm, prompts, params)
    drafted, accepted = drafted_and_accepted(llm)
    llm.sleep()
    llm.wake_up()
    for cache in llm._local._engine.draft.caches():  # as a card's may be, whose memory others have used meanwhile
        with torch.inference_mode():
            cache.fill_(torch.nan)
    results(llm, prompts, params)
    assert accepted and drafted_and_accepted(llm) == (2 * drafted, 2 * accepted)
