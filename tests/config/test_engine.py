import pickle

import pytest

from tests.config.folders import refused, write_model
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError

GENERATION = {"temperature": 0.6, "top_k": 20, "max_new_tokens": 50, "do_sample": False, "eos_token_id": [5, 7, 900]}


def test_a_folder_resolves(tmp_path):
    config = resolve(EngineArgs(write_model(tmp_path, temperature=0.5)))
    assert (config.model.family, config.tokenizer_folder) == ("llama", tmp_path)
    assert (config.generation.sampling_defaults, config.generation.eos_token_ids) == ({"temperature": 0.5}, (2,))
    assert pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("keywords", "defaults", "cap"),
    [
        ({}, {"temperature": 0.6, "top_k": 20, "max_tokens": 50}, None),
        ({"generation_config": "vllm"}, {}, None),
        (
            {"override_generation_config": {"max_new_tokens": 9, "top_k": 0}},
            {"temperature": 0.6, "top_k": 0, "max_tokens": 9},
            9,
        ),
        ({"generation_config": "vllm", "override_generation_config": {"temperature": 0}}, {"temperature": 0}, None),
    ],
)
def test_generation_config_gives_defaults_and_end_tokens(tmp_path, keywords, defaults, cap):
    folder = write_model(tmp_path, {"generation_config.json": GENERATION}, top_p=0.1)
    generation = resolve(EngineArgs(folder, **keywords)).generation
    assert (generation.sampling_defaults, generation.max_tokens_cap) == (defaults, cap)
    assert generation.eos_token_ids == (5, 7)


def test_a_generation_config_of_the_users_own_caps_requests(tmp_path):
    model = write_model(tmp_path / "model", {"generation_config.json": GENERATION})
    own = write_model(tmp_path / "own", {"generation_config.json": {"max_new_tokens": 4}})
    generation = resolve(EngineArgs(model, generation_config=own)).generation
    assert (generation.sampling_defaults, generation.max_tokens_cap) == ({"max_tokens": 4}, 4)
    assert generation.eos_token_ids == (5, 7)


def test_bad_generation_settings_are_refused(tmp_path):
    folder = write_model(tmp_path, {"generation_config.json": {"top_p": "high"}})
    with refused("top_p must be.*override_generation_config"):
        resolve(EngineArgs(folder))
    assert (
        resolve(EngineArgs(folder, override_generation_config={"top_p": 1})).generation.sampling_defaults["top_p"] == 1
    )
    with refused("did you mean 'max_new_tokens'"):
        resolve(EngineArgs(folder, override_generation_config={"max_tokens": 5}))


def test_a_length_beyond_the_context_needs_rotary_positions_and_consent(tmp_path, monkeypatch, log_lines):
    llama = write_model(tmp_path / "llama")
    gpt2 = write_model(tmp_path / "gpt2", model_type="gpt2", architectures=None)
    assert resolve(EngineArgs(llama, max_model_len=128)).args.max_model_len == 128
    with refused("a prompt and a reply"):
        resolve(EngineArgs(llama, max_model_len=1))
    with refused("max_model_len=129.*128.*ALLOW_LONG"):
        resolve(EngineArgs(llama, max_model_len=129))
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    assert resolve(EngineArgs(llama, max_model_len=129)).args.max_model_len == 129
    assert "poor text" in log_lines[-1]
    with refused("no further positions"):
        resolve(EngineArgs(gpt2, max_model_len=129))


def test_an_override_that_nothing_reads_is_reported(tmp_path, log_lines):
    overrides = {"rope_tehta": 5.0, "torch_dtype": "float16", "rope_parameters": {"rope_theta": 5.0}, "eos_token_id": 3}
    resolve(EngineArgs(write_model(tmp_path), hf_overrides=overrides))
    assert log_lines == ["hf_overrides['rope_tehta'] has no effect on this model; did you mean 'rope_theta'?"]


def test_the_tokenizer_can_be_elsewhere_or_nowhere(tmp_path):
    model = write_model(tmp_path / "model", {"tokenizer.json": None})
    other = write_model(tmp_path / "other", {"tokenizer.json": None, "vocab.json": {}, "merges.txt": ""})
    assert resolve(EngineArgs(model, tokenizer=other)).tokenizer_folder == other
    assert resolve(EngineArgs(model, skip_tokenizer_init=True)).tokenizer_folder is None
    with refused("neither tokenizer.json.*skip_tokenizer_init"):
        resolve(EngineArgs(model))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"config.json": None}, "no config.json"),
        ({"config.json": None, "model.gguf": {}}, "GGUF"),
        ({"config.json": [1]}, "JSON object"),
        ({"quantize_config.json": {"bits": 3}}, "quantize_config.json"),
    ],
)
def test_a_folder_that_is_no_plain_model_is_refused(tmp_path, files, message):
    with refused(message, ModelError):
        resolve(EngineArgs(write_model(tmp_path, files)))


def test_bad_paths_and_files_are_refused(tmp_path):
    with refused("no folder"):
        resolve(EngineArgs(tmp_path / "absent"))
    with refused("is a file"):
        resolve(EngineArgs(write_model(tmp_path) / "config.json"))
    (tmp_path / "generation_config.json").symlink_to(tmp_path / "gone")
    with refused("Cannot read.*generation_config.json"):
        resolve(EngineArgs(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "lla')
    with refused("config.json is not valid JSON"):
        resolve(EngineArgs(tmp_path))


def test_the_rope_arguments_are_short_for_overrides(tmp_path):
    folder = write_model(tmp_path)
    rope = {
        "rope_theta": 5e5,
        "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
    }
    assert resolve(EngineArgs(folder, **rope)).model == resolve(EngineArgs(folder, hf_overrides=rope)).model
    assert resolve(EngineArgs(folder, **rope, max_model_len=512)).model.rotary.theta == 5e5
    with refused("rope_theta and hf_overrides"):
        resolve(EngineArgs(folder, rope_theta=2, hf_overrides=rope))
