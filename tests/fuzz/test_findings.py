"""Inputs that once got past their parser. Each is now refused in one line that holds the given words."""

import json
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.fuzz.oracles import write_files
from tests.weights.quantised_checkpoints import FIXTURES, LAYER, edited, matrices_of
from tokenmill.cli.main import main
from tokenmill.config.adapter import AdapterFiles
from tokenmill.config.adapter_settings import read_settings
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs
from tokenmill.errors import ModelError
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.layers.linear import Linear
from tokenmill.models.borrowed.packed import product
from tokenmill.weights.adapter import read_adapter

DEEP = '{"a":' + "[" * 100_000
POOLING = [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in ("Transformer", "Pooling")]


def short(value):
    return ascii(value)[:40]


@contextmanager
def refused(words):
    with pytest.raises(ModelError, match=words) as caught:
        yield
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"? hf-overrides{'.' * 5000}\n: 1", "too many dots"),
        (r'seed: "\UFFFFFFFF"', "does not fit its YAML type"),
        *((f"{flag}: '{DEEP}'", "must be") for flag in ("lora-modules", "limit-mm-per-prompt", "speculative-config")),
    ],
    ids=short,
)
def test_in_the_yaml_file(line, words, tmp_path, capsys):
    (path := tmp_path / "flags.yaml").write_text(line)
    assert main(["serve", str(tmp_path), "--config", str(path)]) == 1
    assert words in capsys.readouterr().err


def test_a_dotted_flag_that_nests_as_deep_as_json_reads(capsys):
    depth = next(depth for depth in range(20_000, 0, -50) if is_readable("[" * depth + "]" * depth)) - 50
    with pytest.raises(SystemExit):
        main(["serve", "--hf-overrides" + ".a" * 100, "[" * depth + "]" * depth, "--no-such-flag"])
    assert len(capsys.readouterr().err.splitlines()) == 1


def is_readable(text):
    try:
        return json.loads(text) is not None
    except RecursionError:
        return False


@pytest.mark.parametrize("pattern", ["(" * 1200, "a{99999999999999999999}"], ids=short)
def test_in_an_adapters_patterns(pattern, tmp_path):
    write_files(tmp_path, {"settings": {"peft_type": "LORA", "rank_pattern": {pattern: 4}}})
    with refused("rank_pattern must be"):
        read_settings(tmp_path / "settings", "adapter")


def test_an_adapter_that_lacks_what_it_trained(tmp_path, log_lines):
    def read(**settings):
        write_files(tmp_path, {"settings": {"peft_type": "LORA", "r": 1} | settings})
        read_adapter(AdapterFiles("adapter", tmp_path / "settings", (tmp_path / "a.safetensors",)))

    save_file({f"model.q_proj.lora_{side}.weight": torch.ones(1, 1) for side in "AB"}, tmp_path / "a.safetensors")
    with refused("lacks those rows"):
        read(trainable_token_indices=[4])
    read(modules_to_save=["lm_head"])
    assert "no tensors for 'lm_head'" in log_lines[-1]


@pytest.mark.parametrize(
    ("scaling", "words"),
    [({"beta_fast": 1e308}, "beta_fast"), ({"beta_slow": 1e-320}, "beta_slow"), ({"a\nb": 1}, "not supported")],
)
def test_in_rotary_scaling(scaling, words, tmp_path):
    write_files(tmp_path, {"config.json": {"model_type": "llama", "rope_scaling": {"rope_type": "yarn"} | scaling}})
    with refused(words):
        resolve(EngineArgs(str(tmp_path), skip_tokenizer_init=True))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"modules.json": [*POOLING, {"type": "\n", "path": ""}]}, "must list modules"),
        ({"modules.json": [POOLING[0], POOLING[1] | {"path": "\n"}]}, "must list modules"),
        ({"modules.json": [*POOLING, {"type": "sentence_transformers.Normalize", "path": "9" * 300}]}, "must list"),
        ({"config_sentence_transformers.json": {"prompts": {"query": "\ud800"}}}, "prompts must be"),
    ],
)
def test_in_the_files_of_sentence_transformers(files, words, tmp_path):
    write_files(tmp_path, {"config.json": {"model_type": "bert"}, "modules.json": POOLING} | files)
    with refused(words):
        resolve(EngineArgs(str(tmp_path), skip_tokenizer_init=True))


@pytest.mark.parametrize(("change", "words"), [({"nested_offset": 10**400}, "unreadable"), ({"shape": "\n"}, "shape")])
def test_in_the_state_of_bitsandbytes(change, words, tmp_path):
    name = f"{LAYER}mlp.down_proj.weight.quant_state.bitsandbytes__nf4"
    state = json.loads(bytes(load_file(FIXTURES / "nf4-nested" / "model.safetensors")[name].tolist())) | change
    edited("nf4-nested", tmp_path, tensors={name: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)})
    with refused(words):
        matrices_of(tmp_path)


def test_rows_of_another_width_never_reach_a_kernel():
    kernels = ReferenceKernels(torch.device("cpu"), torch.float32)
    with refused("gave 7 inputs to a matrix of 8"):
        product(Linear(kernels, kernels.pack(torch.zeros(4, 8))), torch.zeros(2, 7), None)
