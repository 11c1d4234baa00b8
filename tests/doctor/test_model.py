"""Models on the Hub and in folders. No weight is downloaded."""

import importlib.util
import json
import shutil
from types import SimpleNamespace

import pytest

from tests.config.folders import TINY_LLAMA, refused, write_model
from tests.config.mock_hub import REPOSITORY, serving
from tests.server.seeing import vision_model
from tokenmill.config.options import EngineArgs
from tokenmill.doctor import model

__all__ = ["vision_model"]

SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]


def args_of(name=REPOSITORY, **options):
    return EngineArgs(str(name), skip_tokenizer_init=True, **options)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = {"config.json": json.dumps(TINY_LLAMA).encode()} | dict.fromkeys(SHARDS, bytes(2**20))
    with serving(files, tmp_path / "cache", monkeypatch) as server:
        yield server
    assert not set(SHARDS) & set(server.downloads)


def test_a_model_is_examined_where_torch_is_broken(machine, hub, tmp_path, monkeypatch):
    machine.write("torch.py", "raise ImportError")
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": 0}
    for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1}).items():
        monkeypatch.setenv(name, str(value))
    lines = machine.doctor(REPOSITORY, "--skip-tokenizer-init")
    assert lines["Model"].startswith(f"ok {REPOSITORY} is supported: llama, 2 layers, a context of 128")
    assert lines["Weights"].startswith(f"ok 2.0 MiB of {REPOSITORY} will be downloaded to {tmp_path / 'cache'}")
    assert lines["Memory"].startswith("note Whether the model fits is known once")
    lines = machine.doctor(REPOSITORY, "--skip-tokenizer-init", "-tp", 3)
    assert lines["Model"].startswith("PROBLEM tensor_parallel_size=3 does not divide") and "1, 2, 4" in lines["Model"]


def test_a_missing_model_and_a_gated_one_whose_config_is_cached(hub):
    with refused("'owner/other' is no folder or Hub repository"):
        model.check(args_of("owner/other"))
    model.check(args_of())
    hub.token = "key"
    with refused("is gated; accept its terms"):
        model.check_weights(args_of())
    assert model.check_weights(args_of(hf_token="key"))[0].level == "ok"


def test_too_little_disk(hub, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**19))
    model.check(args_of())
    (found,) = model.check_weights(args_of())
    assert found.level == "problem" and "free 1.5 MiB more, or set --download-dir" in found.text
    assert model.check_weights(args_of(load_format="dummy")) == []


def test_weights_that_may_hold_an_adapter_are_not_fetched_to_see(hub):
    hub.files["adapter_config.json"] = b"{}"
    assert "download them first" in model.check(args_of())[0].text
    assert model.check(args_of(base_model="already-merged"))[0].level == "ok"


def test_a_pointer_in_the_place_of_weights(tmp_path):
    (write_model(tmp_path) / "model.safetensors").write_text("version 1\noid sha256:00\nsize 9000\n")
    (found,) = model.check_weights(args_of(tmp_path))
    assert found.level == "problem" and "model.safetensors is cut off or damaged" in found.text


def test_a_model_for_images_needs_its_extra_unless_they_are_turned_off(vision_model, monkeypatch):
    assert model.check(EngineArgs(str(vision_model)))[0].text.endswith("takes images")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "PIL" else find(name, *rest))
    found = model.check(EngineArgs(str(vision_model)))[-1]
    assert found.level == "problem" and "tokenmill[vision]" in found.text
    assert "problem" not in {
        each.level for each in model.check(EngineArgs(str(vision_model), language_model_only=True))
    }
