"""LLM as a guest in someone's program."""

import functools
import gc
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm import tqdm

from tests.api.scripted import BOS, EOS
from tokenmill import LLM, SamplingParams
from tokenmill.errors import ValidationError

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, RuntimeError])
def test_a_failed_call_leaves_nothing_behind(llm, engine, fault):
    def fail():
        if engine.num_steps == 2:
            raise fault

    engine.before_step = fail
    with pytest.raises(fault):
        llm.generate(["a", "b"])
    assert not engine.has_work
    engine.before_step = lambda: None
    assert [output.prompt for output in llm.generate("c")] == ["c"]


def test_a_second_ctrl_c_during_the_clean_up_leaves_nothing_either(llm, engine):
    def interrupt():
        raise KeyboardInterrupt

    engine.before_step = engine.reset = interrupt
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a")
    del engine.reset
    assert llm.reset_prefix_cache()


def test_threads_take_turns(llm, engine):
    engine.script = lambda job: [job.prompt_token_ids[0]] * 3 + [EOS]
    engine.before_step = lambda: time.sleep(0.001)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda token: llm.generate([token])[0].outputs[0].token_ids, range(10, 30))
        assert list(results) == [[token] * 3 + [EOS] for token in range(10, 30)]


def test_deleting_it_closes_the_engine_with_no_collection(model, engine):
    gc.disable()
    try:
        llm = LLM(model)
        outputs = llm.chat(HELLO, SamplingParams(logprobs=1, stop="x"))
        assert not engine.closed
        del llm
        assert engine.closed
        assert outputs[0].finished
    finally:
        gc.enable()


def test_the_progress_bar_can_be_off_or_the_callers_own(llm, capsys):
    llm.generate(["a", "b"])
    assert "2/2" in capsys.readouterr().err
    llm.generate(["a", "b"], use_tqdm=False)
    screen = io.StringIO()
    llm.generate(["a", "b"], use_tqdm=functools.partial(tqdm, file=screen))
    assert "2/2" in screen.getvalue()
    assert capsys.readouterr().err == ""


def test_chat_gives_the_ids_of_apply_chat_template_with_one_bos(llm):
    other = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = llm.get_tokenizer().apply_chat_template([HELLO, other], add_generation_prompt=True, return_dict=False)
    assert [output.prompt_token_ids for output in llm.chat([HELLO, other])] == expected
    assert llm.chat(HELLO)[0].prompt_token_ids == expected[0]
    assert [output.prompt_token_ids for output in llm.chat([np.array(HELLO), np.array(other)])] == expected
    assert expected[0].count(BOS) == 1
    with pytest.raises(ValidationError, match=r"no role.*conversation at index 1"):
        llm.chat([HELLO, [{}]])


def test_a_template_can_come_from_the_call_the_engine_or_the_tokenizer(llm, model):
    llm.get_tokenizer().chat_template = "{{ 'assigned' }}"
    assert llm.chat(HELLO)[0].prompt == "assigned"
    llm = LLM(model, chat_template="{{ 'engine' }}")
    llm.get_tokenizer()
    assert llm.chat(HELLO)[0].prompt == "engine"
    assert llm.chat(HELLO, chat_template="{{ word }}", chat_template_kwargs={"word": "call"})[0].prompt == "call"
    with pytest.raises(ValidationError, match="Pass it on its own"):
        llm.chat(HELLO, chat_template_kwargs={"chat_template": "{{ 'misplaced' }}"})
    with pytest.raises(ValidationError, match="a file that exists"):
        LLM(model, chat_template="missing.jinja")
