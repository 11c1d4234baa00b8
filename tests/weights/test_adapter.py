"""Reading an adapter's tensors, and fitting them to a model's modules."""

import json

import pytest
import safetensors.torch
import torch

from tests.config.folders import refused
from tokenmill.config.adapter import locate_adapter
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError
from tokenmill.weights.adapter import matched, read_adapter

MODULE = "model.layers.0.mlp.up_proj"
DOWN, UP = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"


@pytest.fixture
def read(tmp_path):
    """Reads an adapter of rank 2 for a matrix [5, 3]. `edits` adds tensors or, with None, leaves one out."""

    def write_and_read(edits=None, prefix="base_model.model.", **settings):
        tensors = {DOWN: torch.ones(2, 3), UP: torch.ones(5, 2)} | (edits or {})
        stored = {prefix + name: tensor for name, tensor in tensors.items() if tensor is not None}
        (tmp_path / "adapter_model.safetensors").write_bytes(safetensors.torch.save(stored))
        (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | settings))
        return read_adapter(locate_adapter(str(tmp_path), EngineArgs("m")))

    return write_and_read


def test_an_adapter_outlives_its_file_and_is_known_by_its_content(read):
    first = read()
    others = [read({DOWN: torch.zeros(2, 3)}), read(lora_alpha=4), read(use_rslora=True)]
    assert first.changes[MODULE].down.eq(1).all()
    assert len({adapter.digest for adapter in [first, *others]}) == 4
    assert read(lora_dropout=0.1).digest == first.digest


@pytest.mark.parametrize("prefix", ["", "_orig_mod.base_model.model.", "module.base_model.model.base_model.model."])
def test_wrappers_and_the_adapters_name_are_removed(read, prefix):
    named = {f"{MODULE}.lora_A.mine.weight": torch.ones(2, 3), f"{MODULE}.lora_B.mine.weight": torch.ones(5, 2)}
    assert list(read(named | {DOWN: None, UP: None}, prefix).changes) == [MODULE]


@pytest.mark.parametrize(
    ("edits", "settings", "message"),
    [
        ({UP: None}, {}, "lora_B.weight.*is missing"),
        ({UP: None, DOWN: None}, {}, "holds no tensors"),
        ({}, {"use_dora": True}, "lora_magnitude_vector.*is missing"),
        ({f"{MODULE}.lora_magnitude_vector": torch.ones(5)}, {}, "lora_magnitude_vector.*adapter_config.json"),
        ({f"{MODULE}.lora_magnitude_vector": torch.ones(3)}, {"use_dora": True}, r"lora_magnitude_vector.*\[3\]"),
        ({f"{MODULE}.lora_E": torch.ones(2, 1)}, {}, "lora_E.*not supported"),
        ({f"{MODULE}.lora_A.other.weight": torch.ones(2, 3)}, {}, "same place"),
        ({}, {"rank_pattern": {"up_proj": 4}}, r"lora_A.weight.*\[2, 3\].*rank 4"),
        ({UP: torch.tensor(1.0)}, {}, "shape"),
        ({UP: torch.full((5, 2), torch.nan)}, {}, "lora_B.weight.*NaN"),
        ({UP: torch.ones(0)}, {}, "lora_B.weight.*no values"),
        ({UP: torch.ones(5, 2, dtype=torch.int8)}, {}, "lora_B.weight.*int8"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(read, edits, settings, message):
    with refused(message, ModelError):
        read(edits, **settings)


def test_matching_takes_the_models_names_and_refuses_what_does_not_fit(read):
    adapter, bare = read({f"{MODULE}.base_layer.bias": torch.ones(5)}), MODULE.removeprefix("model.")
    renamed = matched(adapter, {bare: (5, 3)})
    assert (list(renamed.changes), list(renamed.replacements)) == ([bare], [f"{bare}.bias"])
    assert list(matched(renamed, {MODULE: (5, 3)}).changes) == [MODULE]
    with refused("up_proj.lora_A.weight.*no layer"):
        matched(adapter, {"lm_head": (5, 3)})
    with refused(r"up_proj.lora_B.weight.*\[5, 2\].*\[6, 2\]"):
        matched(adapter, {MODULE: (6, 3)})
    rows = {"model.embed_tokens.token_adapter.trainable_tokens_delta": torch.ones(1, 3)}
    with refused("trainable_token_indices"):
        matched(read(rows, trainable_token_indices=[4]), {MODULE: (5, 3)})
