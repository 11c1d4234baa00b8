"""The engine as a neighbour and as a guest: invariance, failures, interrupts and memory."""

import gc
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import tiny_checkpoint
from tests.core.oracle import errors_against, load_oracle, random_prompts
from tokenmill import LLM, SamplingParams
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.core.engine import Engine
from tokenmill.plan import Job, LogitEdits, Sampling

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


def tokens(llm, prompts, params=GREEDY):
    return [list(output.outputs[0].token_ids) for output in llm.generate(prompts, params, use_tqdm=False)]


def test_a_seeded_request_on_the_cpu_is_the_same_to_the_bit_whatever_its_company(smollm2):
    def result(output):
        choice = output.outputs[0]
        return choice.token_ids, [{token: entry.logprob for token, entry in at.items()} for at in choice.logprobs]

    prompt = "The mill stood at the bend of the river, and every morning its wheel began to turn before the village"
    params = SamplingParams(temperature=0.9, top_p=0.95, seed=7, max_tokens=12, logprobs=3, repetition_penalty=1.1)
    llm = LLM(smollm2, device="cpu")
    (alone,), (cached,) = (llm.generate(prompt, params, use_tqdm=False) for _ in range(2))
    crowded = LLM(smollm2, device="cpu", max_num_batched_tokens=13, num_gpu_blocks_override=6, async_scheduling=True)
    others = ["Once upon a time there was a little", "1 2 3 4 5 6 7", "Hi"]
    chunked = crowded.generate([*others, prompt], [GREEDY] * 3 + [params], use_tqdm=False)[-1]
    assert cached.num_cached_tokens == 16
    assert crowded._local._engine.scheduler.num_preemptions > 0
    assert result(alone) == result(cached) == result(chunked)


def test_results_ignore_what_unused_cache_holds(make_llm, tiny_llama):
    llm, prompts = make_llm(tiny_llama, dtype="bfloat16"), random_prompts([1, 17, 40])
    expected = tokens(llm, prompts)
    llm.reset_prefix_cache()
    runner = llm._local._engine.runner
    with runner.kernels.active():
        for cache in runner._caches:
            cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    assert tokens(llm, prompts) == expected


def test_a_request_whose_logits_turn_to_nan_fails_alone(make_llm, tmp_path, log_lines):
    path = tiny_checkpoint("llama", tmp_path) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.embed_tokens.weight"][330] = torch.nan
    save_file(weights, path)
    llm, prompts = make_llm(tmp_path, async_scheduling=True), random_prompts([20, 40])
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=1, logit_bias={330: -100})
    expected = tokens(llm, prompts, params)
    llm.reset_prefix_cache()

    # The first healthy prompt reads blocks that the poisoned one fills in the same step.
    poisoned = {"prompt_token_ids": [*prompts[0]["prompt_token_ids"], 330]}
    failed, *healthy = (output.outputs[0] for output in llm.generate([poisoned, *prompts], params, use_tqdm=False))
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert "NaN" in log_lines[-1]
    assert [choice.token_ids for choice in healthy] == expected == tokens(llm, prompts, params)


@pytest.mark.parametrize("overlap", [False, True])
def test_bad_words_are_never_completed(tiny_llama, device, overlap):
    options = {"dtype": "float32", "skip_tokenizer_init": True, "max_num_seqs": 4, "async_scheduling": overlap}
    engine = Engine(resolve(EngineArgs(str(tiny_llama), device=device, **options)), None)
    liking = LogitEdits(logit_bias={5: 90, 6: 60, 7: 30})
    for job_id, bad_words in enumerate([(), ((5,),), ((5, 5),), ((5, 5, 5), (6, 5))]):
        engine.add(Job(job_id, [5, 5], 6, Sampling(edits=replace(liking, bad_words=bad_words))))
    outputs = [[], [], [], []]
    while engine.has_work:
        for update in engine.step():
            outputs[update.job_id] += update.token_ids
    engine.close()
    assert outputs == [[5] * 6, [6] * 6, [5, 6] * 3, [5, 5, 6, 6, 6, 6]]  # the prompt does not count


def test_after_an_interrupt_at_any_line_the_same_llm_gives_the_same_answers(make_llm, tiny_llama):
    prompts = random_prompts([40, 3, 20])
    prompts.append(prompts[0])
    expected = tokens(make_llm(tiny_llama), prompts)
    llm = make_llm(tiny_llama, max_num_batched_tokens=24, async_scheduling=True)

    def interrupt_at(line_count, within="tokenmill"):
        def trace(frame, event, _):
            nonlocal line_count
            if within not in frame.f_code.co_filename:
                return None
            line_count -= event == "line"
            if line_count == 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            tokens(llm, prompts)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    # Back to back at first, so that interrupts also land while steps are being recorded.
    assert sum(interrupt_at(line_count) for line_count in range(900, 6000, 211)) > 10
    for holder_of_a_lock in ("api/llm.py", "cpu/pool.py"):
        assert not all(interrupt_at(line_count, holder_of_a_lock) for line_count in range(1, 1000))
    for line_count in range(800, 4000, 397):
        llm.reset_prefix_cache()
        assert interrupt_at(line_count)
        assert not llm._local._engine.has_work
        assert tokens(llm, prompts) == expected


def test_two_engines_work_side_by_side_in_two_threads(make_llm, tiny_llama, tmp_path):
    engines, prompts = [make_llm(tiny_llama), make_llm(tiny_checkpoint("opt", tmp_path))], random_prompts([5, 30, 11])
    results = [[], []]

    def work(index):
        results[index] += [tokens(engines[index], prompts) for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [[tokens(llm, prompts)] * 5 for llm in engines]


def memory_in_use(device):
    if device == "cuda":
        return torch.cuda.memory_reserved()
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_idle_engine_sleeps_and_a_deleted_one_returns_its_memory(make_llm, tiny_llama, device):
    gc.collect()
    gc.disable()  # deletion alone must do it
    try:
        llm = make_llm(tiny_llama, load_format="dummy", hf_overrides={"vocab_size": 400_000})  # 300 MB of weights
        tokens(llm, random_prompts([5, 30]))
        time.sleep(0.1)
        began, loaded = time.process_time(), memory_in_use(device)
        time.sleep(0.3)
        assert time.process_time() - began < 0.03
        del llm
        assert loaded - memory_in_use(device) > 290e6
    finally:
        gc.enable()


def test_the_callers_torch_settings_change_nothing(make_llm, tiny_llama):
    prompts = random_prompts([5, 30])
    params = SamplingParams(seed=0, repetition_penalty=1.2, frequency_penalty=0.1, logprobs=1, prompt_logprobs=1)
    expected, state = tokens(make_llm(tiny_llama), prompts, params), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            llm = make_llm(tiny_llama)
        assert tokens(llm, prompts, params) == expected
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trainers_autocast_changes_nothing(make_llm, tiny_llama, device, monkeypatch):
    monkeypatch.setattr(
        "tokenmill.kernels.cpu.library.runnable_variants", lambda: []
    )  # for torch's matmul, as on a card

    def logprobs():
        (output,) = make_llm(tiny_llama).generate(random_prompts([30]), SamplingParams(seed=0, logprobs=1))
        return output.outputs[0].logprobs

    expected = logprobs()
    with torch.autocast(device, torch.float16):
        assert logprobs() == expected
        assert torch.is_autocast_enabled(device)


def test_enforce_eager_gives_the_same_tokens(make_llm, tiny_llama):
    prompts = random_prompts([5, 30, 11])
    assert tokens(make_llm(tiny_llama, enforce_eager=True), prompts) == tokens(make_llm(tiny_llama), prompts)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_requests_that_read_their_prefix_together_match_transformers(make_llm, tiny_llama, monkeypatch):
    monkeypatch.setattr("tokenmill.runner.sharing.MIN_SAVING", 1)
    prefixes, tails = random_prompts([170, 140]), random_prompts(range(1, 14), seed=1)
    prompts = [
        {"prompt_token_ids": prefixes[index % 3 // 2]["prompt_token_ids"] + tail["prompt_token_ids"]}
        for index, tail in enumerate(tails)
    ]
    params = [SamplingParams(max_tokens=5 + 2 * index, ignore_eos=True, logprobs=2) for index in range(len(tails) + 1)]
    llm = make_llm(tiny_llama, max_num_seqs=9)
    outputs = llm.generate([tails[5], *prompts], params, use_tqdm=False)
    assert errors_against(load_oracle(tiny_llama), outputs).max() < 1e-3
    shapes = [key[1] for key in llm._local._engine.runner._recorder._graphs if key[0] == "body"]
    assert {shape.has_prefill for shape in shapes if shape.shares_prefixes} == {False, True}
