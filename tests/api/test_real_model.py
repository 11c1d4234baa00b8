"""The whole path, on real weights."""

import runpy
from pathlib import Path

import pytest

from tokenmill import LLM, SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def test_chat_text_stops_and_interrupts_on_a_real_engine(smollm2):
    llm = LLM(smollm2, max_model_len=128)
    tokenizer, params = llm.get_tokenizer(), SamplingParams(temperature=0, max_tokens=24)
    (output,) = llm.chat(QUESTION, params)
    (choice,) = output.outputs
    assert output.prompt == tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)

    class InterruptedBar:
        def __init__(self, **_):
            self.close = lambda: None

        def update(self, _):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], [SamplingParams(max_tokens=1), params], use_tqdm=InterruptedBar)

    params.stop = "aris"
    (stopped,) = llm.chat(QUESTION, params)[0].outputs
    assert (stopped.text, stopped.stop_reason) == (choice.text[: choice.text.index("aris")], "aris")
    assert llm.reset_prefix_cache()


@pytest.mark.parametrize("name", ["generate", "chat", "score"])
def test_the_examples_run(smollm2, name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))
    assert capsys.readouterr().out.strip()
