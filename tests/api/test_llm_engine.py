"""LLMEngine on the scripted engine, and on replicas of the stand-in."""

import gc
import os
import signal

import pytest

from tests.server import stand_in
from tokenmill import LLM, EngineArgs, LLMEngine, PoolingParams, SamplingParams
from tokenmill.api import child
from tokenmill.errors import EngineDeadError, ValidationError
from tokenmill.sampling_params import RequestOutputKind

LONG = SamplingParams(max_tokens=200)


def finish(stepper):
    outputs = []
    while stepper.has_unfinished_requests():
        outputs += stepper.step()
    return outputs


def test_each_kind_of_output_comes_as_asked(model, engine):
    stepper = LLMEngine.from_engine_args(EngineArgs(model=model))
    engine.says("one two. three")
    for kind in RequestOutputKind:
        params = SamplingParams(n=2, max_tokens=50, stop=".", output_kind=kind)
        assert stepper.add_request(kind.name, "Count", params, arrival_time=5.0) == kind.name
    assert stepper.get_num_unfinished_requests() == 3
    outputs = finish(stepper)
    growing, pieces, (whole,) = (
        [each for each in outputs if each.request_id == kind.name] for kind in RequestOutputKind
    )
    assert [choice.text for choice in whole.outputs] == ["one two"] * 2 and whole.metrics.arrival_time == 5
    assert growing[-1].outputs == whole.outputs and [each.finished for each in growing].count(True) == 1
    assert [len(each.outputs[1].token_ids) for each in growing] == list(range(1, len(growing) + 1))
    assert "".join(each.outputs[1].text for each in pieces) == "one two"
    assert stepper.step() == [] and not engine.running


def test_an_aborted_request_says_no_more_and_frees_its_id(llm, engine):
    stepper = llm.llm_engine
    for name in ("a", "ab", "b"):
        stepper.add_request(name, "x", LONG)
    stepper.step()
    stepper.abort_request("ab")
    assert {output.request_id for output in stepper.step()} == {"a", "b"}
    stepper.add_request("ab", "x", LONG)
    stepper.abort_request(["a", "a", "b", "ab", "unknown"])
    assert not stepper.has_unfinished_requests() and not engine.running


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        (("taken", "x", LONG), "request_id"),
        ((1, "x", LONG), "request_id"),
        (("new", "x", None), "params"),
        (("new", "x", PoolingParams()), "runner"),
        (("new", [10**6], LONG), "prompt"),
        (("new", "x", LONG, "now"), "arrival_time"),
    ],
)
def test_a_refused_request_leaves_the_others_alone(llm, arguments, parameter):
    llm.llm_engine.add_request("taken", "x", LONG)
    with pytest.raises(ValidationError) as raised:
        llm.llm_engine.add_request(*arguments)
    assert raised.value.parameter == parameter
    assert [output.request_id for output in llm.llm_engine.step()] == ["taken"]


def test_generate_returns_its_own_and_keeps_the_news_of_added_requests(llm):
    stepper = llm.llm_engine
    stepper.add_request("2", "x", SamplingParams(max_tokens=2))  # the id that generate gives its own, too
    stepper.add_request("long", "x", LONG)
    (own,) = llm.generate("y", SamplingParams(max_tokens=5), use_tqdm=False)
    assert (own.request_id, own.prompt, stepper.get_num_unfinished_requests()) == ("2", "y", 2)
    news = {output.request_id: (len(output.outputs[0].token_ids), output.finished) for output in stepper.step()}
    assert news == {"2": (2, True), "long": (6, False)}


def test_an_interrupted_step_aborts_every_request(llm, engine):
    llm.llm_engine.add_request("a", "x", LONG)
    engine.before_step = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        llm.llm_engine.step()
    engine.before_step = lambda: None
    assert not llm.llm_engine.has_unfinished_requests() and not engine.running
    llm.llm_engine.add_request("a", "x", SamplingParams(max_tokens=2))
    assert finish(llm.llm_engine)[-1].outputs[0].token_ids == [70, 70]


def test_the_engine_closes_with_the_last_of_the_two_objects(model, engine):
    gc.disable()
    try:
        llm = LLM(model)
        stepper = llm.llm_engine
        stepper.add_request("a", "x", LONG)
        del llm
        assert stepper.step() and not engine.closed
        del stepper
        assert engine.closed
    finally:
        gc.enable()


def test_a_model_config_needs_no_weights(model):
    config = EngineArgs(model=model, dtype="half", hf_overrides={"max_position_embeddings": 99}).create_model_config()
    assert (config.model, config.max_model_len, str(config.dtype)) == (model, 99, "torch.float16")
    assert (config.get_vocab_size(), config.get_diff_sampling_param()) == (400, {"temperature": 0.6})
    assert (type(config.hf_config).__name__, config.hf_text_config.max_position_embeddings) == ("LlamaConfig", 99)


def test_replicas_are_stepped_and_a_lost_one_is_an_error(model, monkeypatch):
    monkeypatch.setattr(child, "ENGINE_MODULE", stand_in.MODULE)
    llm = LLM(model, data_parallel_size=2)
    stepper, endless = llm.llm_engine, SamplingParams(max_tokens=250, logit_bias={0: stand_in.MISHAPS["slow"]})
    for index in range(4):
        stepper.add_request(str(index), [10 + index], SamplingParams(max_tokens=3))
    stepper.add_request("aborted", [10], endless)
    stepper.abort_request("aborted")
    assert llm.generate([[20]], SamplingParams(max_tokens=2), use_tqdm=False)[0].outputs[0].token_ids == [20, 20]
    finished = {output.request_id: output.outputs[0].token_ids for output in finish(stepper) if output.finished}
    assert finished == {str(index): [10 + index] * 3 for index in range(4)}

    stepper.add_request("lost", [10], endless)
    (busy,) = [replica for replica in llm._local._engine.replicas if replica.num_jobs]
    os.kill(busy.child.pid, signal.SIGKILL)
    with pytest.raises(EngineDeadError):
        finish(stepper)
    assert not stepper.has_unfinished_requests()
