"""LLM and AsyncLLM with several replicas: on the stand-in engine, which repeats each prompt, and on the real one."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server import stand_in
from tests.server.running import eventually
from tokenmill import LLM, AsyncEngineArgs, AsyncLLMEngine, SamplingParams, processes
from tokenmill.api import child, starting
from tokenmill.errors import CapacityError, EngineDeadError, ModelError, ValidationError
from tokenmill.lora.request import LoRARequest

SHORT = SamplingParams(max_tokens=3)
SLOW = {0: stand_in.MISHAPS["slow"]}
ENDLESS = SamplingParams(max_tokens=250, logit_bias=SLOW)


@pytest.fixture
def spawned(monkeypatch):
    """The processes that the test starts, which are stand-ins."""
    started, spawn = [], processes.spawn
    monkeypatch.setattr(child, "ENGINE_MODULE", stand_in.MODULE)
    monkeypatch.setattr(processes, "spawn", lambda *args: started.append(spawn(*args)) or started[-1])
    return started


@pytest.fixture(scope="module")
def pair(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "ENGINE_MODULE", stand_in.MODULE)
        return LLM(model, data_parallel_size=2, max_num_seqs=2)


def prompts(count):
    return [{"prompt_token_ids": [10 + index]} for index in range(count)]


def assert_works(llm, count=8):
    outputs = llm.generate(prompts(count), SHORT, use_tqdm=False)
    assert [output.outputs[0].token_ids for output in outputs] == [[10 + index] * 3 for index in range(count)]


def replicas_of(llm):
    return llm._local._engine.replicas


def once_busy(llm, act):
    threading.Thread(
        target=lambda: eventually(lambda: all(each.num_jobs for each in replicas_of(llm))) and act()
    ).start()


def test_outputs_keep_their_order_in_threads_and_within_an_event_loop(pair):
    async def in_a_notebook():
        assert_works(pair, 100)

    asyncio.run(in_a_notebook())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_works, [pair] * 3, [0, 1, 30]))
    outputs = pair.generate(["one two", "three two"], SamplingParams(n=2, stop="two", max_tokens=99), use_tqdm=False)
    assert [[each.text for each in output.outputs] for output in outputs] == [["one "] * 2, ["three "] * 2]
    assert pair.reset_prefix_cache() and pair.get_metrics() == []


def test_a_replica_that_is_held_up_gets_no_more_of_the_backlog(pair):
    def computed():
        return [replica.load.num_computed_tokens for replica in replicas_of(pair)]

    before, stopped = computed(), replicas_of(pair)[0].child.pid
    os.kill(stopped, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        try:
            call = pool.submit(assert_works, pair, 60)
            eventually(lambda: computed()[1] - before[1] == 56 * 3)  # the other holds two batches of two
        finally:
            os.kill(stopped, signal.SIGCONT)
        call.result()


def test_ctrl_c_leaves_nothing_running(pair):
    once_busy(pair, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        pair.generate(prompts(50), ENDLESS, use_tqdm=False)
    assert pair.reset_prefix_cache()  # which it does only when nothing runs
    assert_works(pair)


def test_a_death_fails_the_call_and_later_calls_use_the_rest(model, spawned, log_lines):
    llm = LLM(model, data_parallel_size=2)
    once_busy(llm, spawned[1].kill)
    with pytest.raises(EngineDeadError, match=r"Replica 1 has ended, which leaves 1 of 2\. .* killed"):
        llm.generate(prompts(4), ENDLESS, use_tqdm=False)
    assert any(line.startswith("Replica 1 has ended") for line in log_lines)
    assert llm.reset_prefix_cache()
    assert_works(llm)
    spawned[0].kill()
    with pytest.raises(EngineDeadError, match="Replica 0 has ended, and none is left"):
        assert_works(llm)


def test_the_shortest_context_holds_and_deleting_it_ends_the_processes(model, spawned, monkeypatch):
    monkeypatch.setenv("STAND_IN_REPLICA_1", "short")
    llm = LLM(model, data_parallel_size=2)
    assert llm.llm_engine.model_config.max_model_len == 128
    assert_works(llm)
    del llm
    assert [process.returncode for process in spawned] == [-signal.SIGKILL] * 2


def test_a_failed_start_ends_the_replicas_that_are_still_loading(model, spawned, monkeypatch):
    monkeypatch.setenv("STAND_IN_REPLICA_0", "hang")
    monkeypatch.setenv("STAND_IN_REPLICA_1", "fail")
    with pytest.raises(CapacityError, match=r"Replica 1 could not start\. The card is full"):
        LLM(model, data_parallel_size=2)
    assert None not in [process.returncode for process in spawned]


def test_a_start_that_hangs_is_given_up(model, spawned, monkeypatch):
    monkeypatch.setenv("STAND_IN_REPLICA_0", "hang")
    monkeypatch.setattr(starting, "_GRACE_SECONDS", 0)
    with pytest.raises(EngineDeadError, match=r"Replica 0 could not start\. .* 0\.3 s.* distributed_timeout_seconds"):
        LLM(model, data_parallel_size=2, distributed_timeout_seconds=0.1)
    assert None not in [process.returncode for process in spawned]


def test_async_requests_can_be_pinned_and_avoid_a_replica_that_died_between_loops(model, spawned):
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, data_parallel_size=2))

    async def text(rank):
        return [each async for each in engine.generate("a", SHORT, "id", data_parallel_rank=rank)][-1].outputs[0].text

    assert asyncio.run(text(1)) == asyncio.run(text(1))
    assert engine._engine.replicas[0].load.num_computed_tokens == 0
    spawned[0].kill()
    spawned[0].wait()
    assert asyncio.run(text(None)) == asyncio.run(text(1)) and engine.is_running
    for rank, cause in [(0, "has ended"), (2, "from 0 to 1"), (-1, "from 0 to 1"), ("1", "an integer")]:
        with pytest.raises(ValidationError, match=cause):
            asyncio.run(text(rank))
    engine.shutdown()


@pytest.mark.slow
def test_real_replicas_give_one_replicas_tokens_with_adapters_and_drafts(tmp_path):
    from tests.adapters import write_adapter
    from tests.checkpoints import tiny_checkpoint
    from tests.core.oracle import random_prompts

    (base := tmp_path / "base").mkdir()
    tiny_checkpoint("llama", base)
    write_adapter(base, tmp_path / "adapter", seed=0)
    options = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "enable_lora": True, "max_num_seqs": 2}
    options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    asked = random_prompts([1, 90, 33, 120, 7, 64] * 2)
    params = [SamplingParams(temperature=index % 3, n=1 + index % 3, logprobs=0, max_tokens=20) for index in range(12)]
    adapters = [LoRARequest("adapter", 1, str(tmp_path / "adapter")), None, None] * 4

    def results(llm):
        outputs = llm.generate(asked, params, lora_request=adapters, use_tqdm=False)
        choices = [choice for output in outputs for choice in output.outputs]
        scored = [pair for choice in choices for pair in zip(choice.token_ids, choice.logprobs, strict=True)]
        return [choice.token_ids for choice in choices], [entries[token].logprob for token, entries in scored]

    token_ids, logprobs = results(LLM(base, **options))
    two = LLM(base, data_parallel_size=2, **options)
    assert results(two) == (token_ids, pytest.approx(logprobs, abs=1e-3))
    assert all(replica.load.num_computed_tokens for replica in replicas_of(two))
    assert [metric.labels["engine"] for metric in two.get_metrics()] == ["0"] * 4 + ["1"] * 4
    (tmp_path / "adapter/adapter_model.safetensors").write_bytes(b"spoilt")
    with pytest.raises(ModelError):
        results(two)
