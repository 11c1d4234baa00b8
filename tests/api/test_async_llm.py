"""AsyncLLM on the stand-in engine, which repeats each prompt."""

import asyncio
import gc
import os
import signal

import pytest

from tests.server import stand_in
from tests.server.running import eventually
from tokenmill import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tokenmill.api import child
from tokenmill.errors import EngineDeadError, ModelError
from tokenmill.sampling_params import RequestOutputKind

SLOW = {0: stand_in.MISHAPS["slow"]}
ENDLESS = SamplingParams(max_tokens=250, logit_bias=SLOW)


def start(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "ENGINE_MODULE", stand_in.MODULE)
        return AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, disable_log_requests=True))


@pytest.fixture(scope="module")
def shared(model):
    """Each test uses it from an event loop of its own."""
    engine = start(model)
    yield engine
    engine.shutdown()


async def gathered(outputs):
    return [output async for output in outputs]


def test_the_tokenizer_comes_with_or_without_await(shared):
    async def as_older_servers_ask():
        return await shared.get_tokenizer()

    assert asyncio.run(as_older_servers_ask()) is shared.get_tokenizer()
    assert shared.get_tokenizer().decode(shared.tokenizer.encode("xz"), skip_special_tokens=True) == "xz"


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output(shared, kind):
    params = SamplingParams(max_tokens=7, logit_bias=SLOW, output_kind=kind)
    outputs = asyncio.run(gathered(shared.generate("xz", params, "mine")))
    texts = [output.outputs[0].text for output in outputs]
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {(output.request_id, output.prompt) for output in outputs} == {("mine", "xz")}
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    if kind is RequestOutputKind.DELTA:
        assert "".join(texts) == "xzxz"
    else:
        assert texts[-1] == "xzxz" and all(map("xzxz".startswith, texts))


def test_requests_run_together_and_a_bad_one_fails_alone(shared):
    async def main():
        prompts = [{"prompt_token_ids": [token]} for token in (69, 70, 400)]
        runs = [gathered(shared.generate(each, SamplingParams(max_tokens=3), str(each))) for each in prompts]
        return await asyncio.gather(*runs, return_exceptions=True)

    first, second, bad = asyncio.run(main())
    assert (first[-1].outputs[0].text, second[-1].outputs[0].text) == ("aaa", "bbb")
    assert isinstance(bad, ValueError) and "400" in str(bad)


@pytest.mark.parametrize("how", ["abort", "close", "cancel"])
def test_a_request_can_be_ended(shared, how):
    async def main():
        outputs = shared.generate("a", ENDLESS, "mine")
        await anext(outputs)
        assert not await shared.reset_prefix_cache()
        with pytest.raises(ValueError, match="still running"):
            await anext(shared.generate("a", ENDLESS, "mine"))
        if how == "abort":
            await shared.abort(["mine", "unknown"])
            assert (await gathered(outputs))[-1].outputs[0].finish_reason == "abort"
        elif how == "close":
            await outputs.aclose()
        else:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(gathered(outputs), 0.01)
        assert await shared.reset_prefix_cache()  # which it does only when nothing runs

    asyncio.run(main())


def test_death_reaches_every_caller(model):
    engine = start(model)

    async def main():
        await engine.check_health()
        outputs = engine.generate("a", ENDLESS, "mine")
        await anext(outputs)
        os.kill(engine._engine.replicas[0].child.pid, signal.SIGKILL)
        for call in (gathered(outputs), engine.check_health(), gathered(engine.generate("a", ENDLESS, "next"))):
            with pytest.raises(EngineDeadError, match="killed"):
                await call

    asyncio.run(main())
    assert engine.errored and not engine.is_running


def test_a_death_before_the_first_request_shows(model):
    engine = start(model)
    assert not engine.is_stopped
    os.kill(engine._engine.replicas[0].child.pid, signal.SIGKILL)
    eventually(lambda: engine.errored)
    assert engine.is_stopped and "killed" in str(engine.dead_error)
    with pytest.raises(EngineDeadError, match="killed"):
        asyncio.run(engine.check_health())


def test_deleting_it_ends_its_process(model):
    engine = start(model)
    asyncio.run(gathered(engine.generate("a", SamplingParams(), "mine")))
    process = engine._engine.replicas[0].child._process
    del engine
    gc.collect()
    assert eventually(lambda: process.poll() is not None)


def test_a_failed_start_raises_what_llm_would(model):
    with pytest.raises(ModelError, match="safetensors"):
        AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, device="cpu"))  # the real engine, and no weights
