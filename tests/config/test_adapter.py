"""Which files make the model when `model=` is an adapter, and which settings are refused."""

import json
import os

import pytest
import safetensors.torch
import torch

from tests.config.folders import TINY_LLAMA, refused, write_model
from tests.config.mock_hub import COMMIT, REPOSITORY, serving
from tokenmill.config.adapter import locate_adapter
from tokenmill.config.engine import resolve
from tokenmill.config.lora_modules import LoraModule
from tokenmill.config.options import EngineArgs
from tokenmill.config.server_options import ServerArgs
from tokenmill.config.tensor_shapes import tensor_shapes
from tokenmill.errors import ModelError

FACTORS = {"base_model.model.model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(8, 64)}


@pytest.fixture
def base(tmp_path):
    files = {"generation_config.json": {"eos_token_id": 7}, "tokenizer_config.json": {}, "chat_template.jinja": "base"}
    return write_model(tmp_path / "base", files | {"model.safetensors": {}})


@pytest.fixture
def make_adapter(tmp_path, base):
    def make(files=None, tensors=FACTORS, **settings):
        settings = {"peft_type": "LORA", "base_model_name_or_path": str(base)} | settings
        own = {"config.json": None, "tokenizer.json": None, "adapter_config.json": settings}
        folder = write_model(tmp_path / "adapter", own | (files or {}))
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
        return folder

    return make


def test_the_base_supplies_what_the_adapter_lacks(make_adapter, base):
    config = resolve(EngineArgs(make_adapter()))
    assert config.files.folder == config.tokenizer_folder == base
    assert 7 in config.generation.eos_token_ids


def test_the_adapters_own_tokenizer_and_generation_config_win(make_adapter, base):
    folder = make_adapter({"tokenizer.json": {}, "generation_config.json": {"eos_token_id": 9}})
    config = resolve(EngineArgs(folder))
    assert config.tokenizer_folder == folder
    assert 9 in config.generation.eos_token_ids and 7 not in config.generation.eos_token_ids
    assert resolve(EngineArgs(folder, tokenizer=base)).tokenizer_folder == base


@pytest.mark.parametrize(
    ("own", "from_base"),
    [
        ("chat_template.jinja", ["config.json", "tokenizer.json", "tokenizer_config.json"]),
        ("tokenizer_config.json", ["config.json", "tokenizer.json"]),
    ],
)
def test_an_adapters_template_joins_the_bases_vocabulary(make_adapter, base, own, from_base):
    adapter = make_adapter({own: {"chat_template": "own"}})
    folder = resolve(EngineArgs(adapter)).tokenizer_folder
    assert {path.resolve() for path in folder.iterdir()} == {adapter / own, *(base / name for name in from_base)}


@pytest.mark.parametrize("named", ["/on/another/machine", None, ""])
def test_base_model_replaces_a_missing_base(make_adapter, base, named):
    folder = make_adapter(base_model_name_or_path=named)
    with refused("set base_model to", ModelError):
        resolve(EngineArgs(folder))
    assert resolve(EngineArgs(folder, base_model=base)).files.folder == base


def test_a_base_must_be_a_model(make_adapter, tmp_path):
    folder = make_adapter()
    with refused("the adapter itself.*base_model"):
        resolve(EngineArgs(folder, base_model=f"{folder}/."))
    other = write_model(tmp_path / "other", {"adapter_config.json": {}, "adapter_model.bin": {}})
    with refused("an adapter too"):
        resolve(EngineArgs(folder, base_model=other))
    with refused("has no config.json.*base_model"):
        resolve(EngineArgs(folder, base_model=tmp_path))


def test_base_model_is_refused_where_it_would_do_nothing(make_adapter, base):
    with refused("not an adapter"):
        resolve(EngineArgs(base, base_model=base))
    with refused("no full weights"):
        resolve(EngineArgs(make_adapter(), base_model="already-merged"))


def test_full_weights_beside_an_adapter_get_a_line_on_what_to_pass(make_adapter, base, log_lines):
    folder = make_adapter({"config.json": TINY_LLAMA, "model.safetensors": {}})
    assert resolve(EngineArgs(folder)).files.folder == base
    (line,) = log_lines
    assert "base_model='already-merged'" in line and f"base_model='{folder}'" in line
    make_adapter(base_model_name_or_path="/gone")
    with refused("already-merged"):
        resolve(EngineArgs(folder))


def test_half_an_adapter_is_refused_unless_there_are_full_weights(make_adapter, base, log_lines):
    folder = make_adapter()
    (folder / "adapter_config.json").rename(base / "adapter_config.json")
    with refused("no adapter_config.json"):
        resolve(EngineArgs(folder))
    assert resolve(EngineArgs(base)).adapter is None
    assert "full weights run alone" in log_lines[0]
    (make_adapter() / "adapter_model.safetensors").unlink()
    with refused("no adapter_model.safetensors"):
        resolve(EngineArgs(folder))


def test_a_config_beside_the_adapter_that_disagrees_gets_a_warning(make_adapter, log_lines):
    config = resolve(EngineArgs(make_adapter({"config.json": TINY_LLAMA | {"max_position_embeddings": 512}})))
    assert config.model.context_length == 128
    assert "context_length" in log_lines[0]


def test_a_resized_embedding_needs_a_resized_head(make_adapter):
    table = {"base_model.model.model.embed_tokens.base_layer.weight": torch.ones(103, 64)}
    with refused("from 100 to 103"):
        resolve(EngineArgs(make_adapter(tensors=table)))
    folder = make_adapter(tensors=table | {"base_model.model.lm_head.weight": torch.ones(103, 64)})
    assert resolve(EngineArgs(folder)).model.vocab_size == 103


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("alora_invocation_tokens", [5]),
        ("use_qalora", True),
        ("a_later_variant", {"on": True}),
        *[("init_lora_weights", start) for start in ("pissa_niter_4", "olora", "corda", "loftq", "lora_ga")],
        ("r", 0),
        ("lora_alpha", "16"),
        ("rank_pattern", {"(": 4}),
        ("alpha_pattern", {"q_proj": None}),
        ("trainable_token_indices", [-1]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(make_adapter, key, value):
    folder = make_adapter(**{key: value})
    with refused(key, ModelError):
        resolve(EngineArgs(folder))
    with refused(key, ModelError):
        locate_adapter(str(folder), EngineArgs("m"))


def test_an_adapter_on_the_hub_downloads_only_what_it_needs(make_adapter, base, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in make_adapter().iterdir()}
    files |= {"config.json": json.dumps(TINY_LLAMA).encode(), "adapter_model.bin": b"", "model.safetensors": b""}
    with serving(files, tmp_path / "cache", monkeypatch) as hub:
        config = resolve(EngineArgs(REPOSITORY, tokenizer=base))
        assert sorted(hub.downloads) == ["adapter_config.json", "adapter_model.safetensors", "config.json"]
        hub.requests.clear()
        assert locate_adapter(REPOSITORY, EngineArgs("m", revision="of-the-model")).paths == config.adapter.paths
        assert hub.requests == []


def test_a_base_on_the_hub_is_taken_at_the_adapters_revision(make_adapter, base, tmp_path, monkeypatch):
    with serving({path.name: path.read_bytes() for path in base.iterdir()}, tmp_path / "cache", monkeypatch):
        folder = make_adapter(base_model_name_or_path=REPOSITORY, revision=COMMIT)
        assert resolve(EngineArgs(folder)).files.snapshot.repository.revision == COMMIT
        make_adapter(base_model_name_or_path=REPOSITORY, revision="deleted")
        with refused("set base_model.*no revision 'deleted'"):
            resolve(EngineArgs(folder))
        assert resolve(EngineArgs(folder, base_model=REPOSITORY)).files.source == REPOSITORY


def test_what_unsloth_adds_to_the_settings_is_passed_over(make_adapter, base, tmp_path, monkeypatch):
    marks = {"revision": "unsloth", "unsloth_training_method": "qlora", "unsloth_load_in_4bit": True}
    with serving({path.name: path.read_bytes() for path in base.iterdir()}, tmp_path / "cache", monkeypatch):
        folder = make_adapter(base_model_name_or_path=REPOSITORY, **marks)
        assert resolve(EngineArgs(folder)).files.snapshot.repository.revision == "main"


def test_reading_a_pickles_shapes_runs_none_of_its_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "adapter_model.bin"
    torch.save({"a": torch.nn.Parameter(torch.ones(2, 3)), "b": torch.ones(4, dtype=torch.bfloat16)}, path)
    assert tensor_shapes(path) == {"a": (2, 3), "b": (4,)}
    torch.save({"a": MakesAFolder()}, path)
    assert tensor_shapes(path) == {}
    assert not (tmp_path / "made").exists()


def test_lora_modules_come_in_both_of_vllms_forms():
    given = ["a=/x=y", '{"name": "b", "path": "o/n", "base_model_name": "m"}', {"name": "c", "path": "p"}]
    modules = [LoraModule("a", "/x=y"), LoraModule("b", "o/n", "m"), LoraModule("c", "p")]
    assert ServerArgs(lora_modules=given).lora_modules == ServerArgs(lora_modules=modules).lora_modules == modules
    for bad in ("a", "=b", '{"name": "a"}', '{"name": "a", "path": "b", "rank": "8"}', ["a=b", "a=c"], 3):
        with refused("^lora_modules must be"):
            ServerArgs(lora_modules=bad)


def test_lora_arguments_are_checked_against_each_other(base, log_lines):
    resolve(EngineArgs(base, max_loras=4))
    assert log_lines == ["max_loras is ignored: enable_lora is not set."]
    resolve(EngineArgs(base, enable_lora=True, dtype="half", lora_dtype="float16"))
    with refused("^lora_dtype"):
        resolve(EngineArgs(base, enable_lora=True, dtype="bfloat16", lora_dtype="float16"))
    with refused("^max_cpu_loras"):
        resolve(EngineArgs(base, enable_lora=True, max_loras=4, max_cpu_loras=2))
