"""Families from outside the package, through examples/granite_family.py."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.core.borrowed import shrunk_checkpoint, worst_error
from tests.core.oracle import load_oracle
from tokenmill import EngineArgs, ModelRegistry, SamplingParams
from tokenmill.config import registry
from tokenmill.config.engine import resolve
from tokenmill.errors import ModelError, ValidationError

GRANITE = "GraniteForCausalLM"
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.4, "residual_multiplier": 0.6}
NATIVE = {"model_impl": "tokenmill", "max_num_batched_tokens": 19}


@pytest.fixture(autouse=True)
def example(monkeypatch):
    monkeypatch.setattr(registry, "_references", {})
    monkeypatch.setattr(registry, "_objects", {})
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    yield importlib.import_module("granite_family")
    sys.modules.pop("granite_family", None)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return shrunk_checkpoint("granite", tmp_path_factory.mktemp("granite"), logits_scaling=2.0, **MULTIPLIERS)


@pytest.mark.parametrize("as_object", [False, True])
def test_the_example_matches_transformers(make_llm, granite, example, as_object):
    assert {"LlamaForCausalLM", GRANITE} & ModelRegistry.get_supported_archs() == {"LlamaForCausalLM"}
    ModelRegistry.register_model(GRANITE, example if as_object else "granite_family")
    assert GRANITE in ModelRegistry.get_supported_archs()
    assert worst_error(make_llm(granite, **NATIVE), load_oracle(granite)) < 1e-3


@pytest.mark.slow
def test_an_entry_point_reaches_ranks_that_never_saw_it_registered(make_llm, device, granite, tmp_path, monkeypatch):
    (package := tmp_path / "mine-1.0.dist-info").mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(f"[tokenmill.models]\n{GRANITE} = granite_family\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert GRANITE in ModelRegistry.get_supported_archs()
    cards = [0, 0] if device == "cuda" else None
    llm = make_llm(granite, tensor_parallel_size=2, device_ids=cards, num_gpu_blocks_override=64, **NATIVE)
    assert worst_error(llm, load_oracle(granite)) < 1e-3


def test_a_family_may_replace_ours_and_use_torch(make_llm, tiny_llama, example):
    class Contrary:
        @staticmethod
        def read(config):
            return replace(example.read(config), extras=dict.fromkeys(example.MULTIPLIERS, 1.0))

        @staticmethod
        def build(config, weights):
            model = example.build(config, weights)
            return replace(model, logits=lambda *arguments: model.logits(*arguments).neg_())

    def first_token():
        params = SamplingParams(temperature=0, max_tokens=1)
        return make_llm(tiny_llama).generate({"prompt_token_ids": [5]}, params)[0].outputs[0].token_ids[0]

    logits = load_oracle(tiny_llama)(torch.tensor([[5]])).logits[0, 0]
    assert first_token() == logits.argmax()
    ModelRegistry.register_model("LlamaForCausalLM", Contrary)
    assert first_token() == logits.argmin()

    reference = registry._objects.popitem()[0]  # as in another process
    with pytest.raises(ModelError, match="only in the process that registered it"):
        registry.load_plugin(reference)


def test_what_is_no_family_is_refused(granite):
    with pytest.raises(ModelError, match="torch module, as vLLM's models are"):
        ModelRegistry.register_model(GRANITE, torch.nn.Linear)
    with pytest.raises(ValidationError, match="module:name"):
        ModelRegistry.register_model(GRANITE, "my/file.py")
    for target, message in {"torch.nn:Linear": "vLLM's", "json": "not a family", "json:absent": "imported"}.items():
        ModelRegistry.register_model(GRANITE, target)
        with pytest.raises(ModelError, match=message):
            resolve(EngineArgs(str(granite)))
    with pytest.raises(ValidationError, match="cannot pool"):
        resolve(EngineArgs(str(granite), runner="pooling"))
