import dataclasses
import io
import json
import os
import pickle
import subprocess
import sys

import huggingface_hub
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from tests.config.folders import TINY_LLAMA, refused
from tests.config.mock_hub import COMMIT, REPOSITORY, serving
from tokenmill.config.engine import resolve
from tokenmill.config.hub import HubError
from tokenmill.config.options import EngineArgs
from tokenmill.weights.checkpoint import open_checkpoint

SMALL_FILES = ["additional_chat_templates/tools.jinja", "config.json", "generation_config.json", "tokenizer.json"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    pickled = io.BytesIO()
    torch.save({"w": torch.ones(2)}, pickled)
    files = {name: name.encode() for name in [*SMALL_FILES, "onnx/model.onnx", "original/model.safetensors"]}
    files["config.json"] = json.dumps(TINY_LLAMA).encode()
    files["generation_config.json"] = b'{"eos_token_id": 7}'
    files["model.safetensors"] = safetensors.torch.save({"w": torch.ones(2)})
    files["pytorch_model.bin"] = pickled.getvalue()
    with serving(files, tmp_path / "cache", monkeypatch) as server:
        yield server


def start(model=REPOSITORY, **keywords):
    config = resolve(EngineArgs(model, **keywords))
    with open_checkpoint(config, torch.device("cpu")) as checkpoint:
        assert checkpoint.read("w", (2,)).tolist() == [1, 1]
    return config


def test_only_the_files_in_use_are_downloaded_and_weights_come_last(hub):
    resolve(EngineArgs(REPOSITORY))
    assert sorted(hub.downloads) == SMALL_FILES
    start()
    assert hub.downloads[len(SMALL_FILES) :] == ["model.safetensors"]
    (repository,) = huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert repository.refs["main"].commit_hash == COMMIT


def test_a_refused_config_downloads_nothing_more(hub):
    with refused("max_model_len"):
        start(max_model_len=10_000)
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_model_starts_without_the_network(hub, revision):
    first = start()
    hub.requests.clear()
    assert start(revision=revision).files.folder == first.files.folder
    assert hub.requests == []


def test_a_cached_model_resolves_without_slow_imports(hub):
    start()
    script = f"""
import sys
from tokenmill.config.engine import EngineArgs, resolve
resolve(EngineArgs({REPOSITORY!r}, download_dir={constants.HF_HUB_CACHE!r}))
print([name for name in ("torch", "transformers", "huggingface_hub.file_download") if name in sys.modules])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_ENDPOINT": hub.url}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "[]"


def cache_with_another_tool(*names):
    for name in names:
        huggingface_hub.hf_hub_download(REPOSITORY, name)


def test_a_cache_that_another_tool_half_filled_is_completed(hub):
    cache_with_another_tool("config.json", "tokenizer.json", "pytorch_model.bin")
    assert start().generation.eos_token_ids == (7,)
    assert "model.safetensors" not in hub.downloads


def test_such_a_cache_serves_with_a_warning_when_the_hub_fails(hub, log_lines):
    cache_with_another_tool("config.json", "tokenizer.json", "model.safetensors")
    hub.failure = 403
    start()
    assert "Using the cached files" in log_lines[0]


def test_offline_mode_makes_no_request(hub, monkeypatch, tmp_path):
    cache_with_another_tool("config.json", "tokenizer.json", "model.safetensors")
    resolve(EngineArgs(REPOSITORY, download_dir=tmp_path / "no-weights"))
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    start()
    with refused("'owner/other' is not in .* HF_HUB_OFFLINE", HubError):
        start("owner/other")
    with refused("model.safetensors of 'owner/tiny' is not in .*no-weights and HF_HUB_OFFLINE", HubError):
        start(download_dir=tmp_path / "no-weights")
    assert hub.requests == []


def test_a_gated_repository_needs_the_token(hub):
    hub.token = "hf_secret"
    with refused("is gated.*HF_TOKEN", HubError):
        start()
    assert "hf_secret" not in repr(start(hf_token="hf_secret"))


def test_a_model_config_does_not_hold_the_token(hub):
    config = EngineArgs(REPOSITORY, hf_token="hf_secret", hf_overrides=lambda config: config).create_model_config()
    assert "hf_secret" not in repr((config, vars(config), dataclasses.asdict(config), pickle.dumps(config)))
    assert pickle.loads(pickle.dumps(config)) == config


def test_unknown_names_and_failures_each_get_a_line(hub, tmp_path):
    with refused("'owner/absent' is no folder or Hub repository", HubError):
        start("owner/absent")
    with refused("no revision 'v9'", HubError):
        start(revision="v9")
    (tmp_path / "file").touch()
    with refused("Cannot save config.json.*download_dir", HubError):
        start(download_dir=tmp_path / "file")
    hub.failure = 403
    with refused("refused access.*403", HubError):
        start()
    hub.failure = 500
    with refused("HTTP 500", HubError):
        start()


def test_no_network_gets_a_line(hub):
    hub.shutdown()
    hub.server_close()
    with refused("Cannot download 'owner/tiny'.*check the network", HubError):
        start()


def test_a_corrupt_download_names_the_file_whose_removal_mends_it(hub):
    stored = (start().files.folder / "model.safetensors").resolve()
    stored.chmod(0o644)
    stored.write_bytes(stored.read_bytes()[:-1])
    with refused(f"truncated or corrupt; delete {stored}"):
        start()
    stored.unlink()
    start()
