"""The parts of the GPU benchmarks that would give a wrong figure in silence."""

import json
from importlib import import_module
from pathlib import Path

import pytest

from tests.config.folders import write_model
from tokenmill import LLM, SamplingParams


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def test_the_limits_of_an_h100():
    rows = import_module("gpu_rows")
    config = json.loads((rows.MODELS / rows.LLAMA.name / "config.json").read_text())
    roofline = import_module("roofline").Roofline(config, 3191e9, 799e12)
    assert rows.DECODE.limits(roofline) == pytest.approx([3191e9 / 15.04e9], rel=0.001)
    assert rows.MANY.limits(roofline) == pytest.approx([13_875], rel=0.001)


def test_a_later_call_merges_its_figures_and_compares_only_on_one_card(tmp_path):
    results, path = import_module("gpu_results").Results, tmp_path / "results.json"
    record = {"model": "llama3-8b", "figure": "decode", "variant": "default", "unit": "tokens/s", "limit": 400}
    for engine, value, card in [("tokenmill", 1, "A"), ("tokenmill", 200, "A"), ("vllm", 160, "B")]:
        results(path).add(record | {"engine": engine, "value": value, "card": card})
    assert results(path).tables().endswith("| 200.0 | 160.0 |  | 50% |")
    results(path).add(record | {"engine": "vllm", "value": 160, "card": "A"})
    assert results(path).tables().endswith("| 200.0 | 160.0 | 1.25 | 50% |")


def test_random_shards_load(tmp_path):
    import_module("random_weights").write(write_model(tmp_path, num_key_value_heads=2, head_dim=16), shard_bytes=50_000)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 2
    llm = LLM(tmp_path, device="cpu", skip_tokenizer_init=True)
    (output,) = llm.generate({"prompt_token_ids": [5, 6]}, SamplingParams(max_tokens=2, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 2


def test_the_steps_that_are_timed_as_verifying_do_verify(tmp_path, monkeypatch):
    speculation = import_module("speculation")
    monkeypatch.setattr(speculation.backoff, "LEAST_CHANCE", 0)  # so that it is put back
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "device": "cpu"}
    config = {"method": "ngram", "num_speculative_tokens": speculation.GPU_DRAFTS}
    llm = LLM(write_model(tmp_path, vocab_size=320, max_position_embeddings=1024), speculative_config=config, **options)
    rows = speculation.verifying_costs(llm._local._engine, 1, batch_sizes=(1, 3), contexts=(60,), steps=2)
    assert [row["drafts"] for row in rows] == [speculation.GPU_DRAFTS] * 2
