import os
import re
from pathlib import Path

import pytest

import tokenmill
from tests.config.folders import refused, write_model
from tokenmill.config.engine import resolve
from tokenmill.config.environment import switch
from tokenmill.config.options import EngineArgs
from tokenmill.config.variables import ENGINE_VARIABLES, SERVER_VARIABLES, SWITCHES, check_environment


def test_every_variable_that_is_read_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in Path(tokenmill.__file__).parent.rglob("*.py"))
    read = set(re.findall(r'\b(?:setting|seconds_setting|switch)\("([A-Z_]+)"', source))
    assert read == (ENGINE_VARIABLES | SERVER_VARIABLES).keys() - {"NO_USAGE_STATS"}
    assert set(re.findall(r'\bswitch\("([A-Z_]+)"', source)) == set(SWITCHES)


@pytest.mark.parametrize(("word", "is_on"), [("1", True), (" True", True), ("2", True), ("n", False), ("OFF", False)])
def test_the_words_of_a_switch(monkeypatch, log_lines, word, is_on):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", word)
    check_environment()
    assert switch("SERVER_DEV_MODE") == is_on and not any("SERVER_DEV_MODE" in line for line in log_lines)


@pytest.mark.parametrize("word", ["none", "flase", '"0"'])
def test_another_word_turns_a_switch_on_with_a_warning(monkeypatch, log_lines, word):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", word)
    check_environment()
    assert switch("SERVER_DEV_MODE") and any(f"{word!r}, which counts as on" in line for line in log_lines)


def test_variables_with_no_effect_are_named_without_their_values(monkeypatch, log_lines):
    environment = {
        "VLLM_TARGET_DEVICE": "h",
        "VLLM_USE_V1": "1",
        "TOKENMILL_APIKEY": "SECRET",
        "VLLM_NO_USAGE_STATS": "1",
    }
    environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVICE_HOST": "h", "VLLM_PORT": "tcp://h:80"}
    monkeypatch.setattr(os, "environ", environment)
    check_environment()
    assert log_lines == [
        "TOKENMILL_APIKEY is ignored; did you mean TOKENMILL_API_KEY?",
        "These environment variables change nothing here: VLLM_TARGET_DEVICE, VLLM_USE_V1.",
    ]


def test_a_name_meant_for_modelscope_is_not_looked_up_elsewhere(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    resolve(EngineArgs(write_model(tmp_path)))
    with refused("USE_MODELSCOPE"):
        resolve(EngineArgs("owner/name"))
