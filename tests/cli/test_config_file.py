import re
from pathlib import Path

import pytest

from tests.cli.launch import launch
from tests.config.folders import refused

pytestmark = pytest.mark.usefixtures("bare_environment")

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.fixture
def launch_with(tmp_path):
    def launch_with(content, line=""):
        (tmp_path / "serve.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return launch(f"--config {tmp_path / 'serve.yaml'} {line}")

    return launch_with


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("port: 9\nmax_model_len: 32k\ntensor-parallel-size: '1'\nhost:", "--port 9 --max-model-len 32k"),
        ("served-model-name: [no, 1.10]\napi-key: 0123", "--served-model-name no 1.10 --api-key 0123"),
        ("revision: 2025-13-45\nmiddleware: a.b\ntokenizer: None", "--revision 2025-13-45 --middleware a.b"),
        ("enable-prefix-caching: false\nenforce-eager: 'True'", "--no-enable-prefix-caching --enforce-eager"),
        ("no-enable-chunked-prefill: true\nenable-lora: false", "--no-enable-chunked-prefill"),
        ("disable-log-requests: false\nhf-token: true", "--enable-log-requests --hf-token"),
        ("hf-overrides: {a: 1e6}\nhf-overrides.b.c: 2", "--hf-overrides.a 1e6 --hf-overrides.b.c 2"),
        ("""hf-overrides: '{"a": 1}'\nallowed-origins: ['*']""", "--hf-overrides.a 1 --allowed-origins *"),
        ("speculative-config: {method: ngram, prompt_lookup_max: 4}", "-sc.method ngram -sc.prompt_lookup_max 4"),
        ("speculative-model: [ngram]", "--speculative-model [ngram]"),
        ("speculative-config: ''\nspec-tokens: null", "-sc null --spec-tokens null --speculative-model="),
        ("<<: {port: 1, seed: 2}\nport: &n 3\nmax-num-seqs: *n", "--seed 2 --port 3 --max-num-seqs 3"),
    ],
)
def test_a_file_means_what_its_flags_would(launch_with, content, line):
    assert launch_with(f"model: m\n{content}") == launch(f"m {line}")


def test_the_documented_file_is_read(launch_with):
    page = (Path(__file__).parents[2] / "docs/server-arguments.md").read_text()
    engine, server = launch_with(re.search("```yaml(.*?)```", page, re.DOTALL)[1])
    assert (engine.max_model_len, server.default_chat_template_kwargs) == (8192, {"enable_thinking": False})


def test_the_command_line_beats_the_file_which_beats_the_environment(launch_with, bare_environment):
    bare_environment["VLLM_API_KEY"] = "variable"
    content = (
        "model: a\nport: 1\nseed: 1\napi-key: file\nenable-log-requests: yes\nserved-model-name: [x]\nquantization: awq"
    )
    line = "--port 8000 --disable-log-requests -q None --served-model-name y z"
    assert launch_with(content, f"b {line}") == launch(f"b {line} --seed 1 --api-key file")
    assert launch_with(content, line) == launch(f"a {line} --seed 1 --api-key file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(launch_with, encoding):
    assert launch_with("model: modèle\r\nport: 9\r\n".encode(encoding)) == launch("modèle --port 9")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: m\nprot: 1", "line 2: 'prot' is not a flag .* Did you mean 'port'"),
        ("port: many", "line 1: port must be an integer"),
        ("port: [1]", "port must be an integer"),
        ("enforce-eager: 3", "enforce-eager must be True or False"),
        ("no-port: true", "not a switch"),
        ("host.a: 1", "host must be"),
        ("max-model-len: 1\nmax_model_len: 2", "line 2: 'max_model_len' is set twice"),
        ("config: other.yaml", "cannot name another"),
        ("api-key:", "api-key must be"),
        ("api-key: []", "api-key must be"),
        ("api-key: [SECRET, ~]", "api-key must be"),
        ("api-key: {SECRET: 1}", "api-key must be"),
        ("api-key: 'SECRET", "not valid YAML"),
        ("api-key: *SECRET", "not valid YAML"),
        ("api-key: !SECRET x", "not valid YAML"),
        ("api-key: !!int SECRET", "does not fit"),
        ("api-key:SECRET", "not a map"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
        ("port: 1\n---\nport: 2", "single document"),
        ("chat-template: {{ messages }}", "put it in quotes"),
        ("- port", "not a map"),
        (b"model: \xff", "UTF-8"),
        ("hf-overrides: &a {b: *a}", "aliases"),
        pytest.param(ALIAS_BOMB, "aliases", id="alias bomb"),
        pytest.param(MERGE_BOMB, "aliases", id="merge bomb"),
        pytest.param("a: " + "[" * 100_000, "nested", id="deep"),
        pytest.param("#" * 300_000, "larger than", id="huge"),
    ],
)
def test_a_bad_file_gets_one_line_and_shows_no_key(launch_with, content, message):
    with refused(f"^--config (?!.*: .*SECRET).*{message}"):
        launch_with(content, "m")


def test_a_file_that_is_missing_or_empty(launch_with, tmp_path, log_lines):
    with refused("cannot be read .No such file"):
        launch(f"m --config {tmp_path}/none.yaml")
    with refused("given twice"):
        launch_with("", "m --config other.yaml")
    assert launch_with("# port: 1", "m") == launch("m")
    assert [line.endswith("sets nothing.") for line in log_lines] == [True]
