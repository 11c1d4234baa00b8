"""`tokenmill as-vllm`, beside plain Python, with another package called vllm on the path."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill
from tokenmill.cli.main import main
from tokenmill.compat.alias import SAME_PATHS

IMPORTS = """
import importlib, importlib.metadata, importlib.util, multiprocessing, pickle, subprocess, sys

def temperature_of(params):
    import vllm
    return type(params) is vllm.SamplingParams and params.temperature

def refusal(statement):
    try:
        exec(statement)
    except ImportError as error:
        return f"{type(error).__name__}: {error}"

if __name__ == "__main__":
    assert importlib.util.find_spec("vllm") and importlib.metadata.version("vllm") == "0.35.0"
    assert "tokenmill" not in sys.modules and sys.customised
    import tokenmill, vllm, vllm.version
    assert vllm.__version__ == vllm.version.__version__ == "0.35.0" != tokenmill.__version__
    assert vllm.lora.request.LoRARequest is tokenmill.lora.request.LoRARequest
    for path in ("outputs", "sampling_params", "engine.arg_utils", "renderers.hf", "config.pooler", "v1.engine"):
        assert importlib.util.find_spec(f"vllm.{path}")
        module = importlib.import_module(f"vllm.{path}")
        assert module is importlib.import_module(f"tokenmill.{path}") and module.__spec__.name == f"tokenmill.{path}"
    from vllm import *
    from vllm.config import PoolerConfig
    assert LLM is tokenmill.LLM and PoolerConfig is tokenmill.config.PoolerConfig

    for path in ("vllm.platforms", "vllm.api", "vllm.compat", "vllm.config.model", "vllm.engine.protocol"):
        assert importlib.util.find_spec(path) is None
        assert refusal(f"import {path}").startswith(f"ModuleNotFoundError: No module named '{path}': Tokenmill stands")
    for statement in ("from vllm import api", "from vllm.config import model", "from vllm.outputs.x import y"):
        assert refusal(statement)
    assert not hasattr(vllm, "core")

    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(temperature_of, [pickle.loads(pickle.dumps(SamplingParams(temperature=0.5)))]) == 0.5
    subprocess.run([sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--help"], check=True)
    subprocess.run(["vllm", "--version"], check=True)
"""
SURROUNDINGS = """
import signal, sys
print(sys.argv, sys.path[0], __name__, __file__, __package__, signal.getsignal(signal.SIGINT), sys.stdin.read())
if sys.argv[1] == "exit":
    sys.exit(7)
if sys.argv[1] == "signal":
    signal.raise_signal(signal.SIGTERM)
raise LookupError("the script's own")
"""


@pytest.fixture
def run(tmp_path):
    site = tmp_path / "site"
    (site / "vllm").mkdir(parents=True)
    (site / "vllm/__init__.py").write_text("raise SystemExit('the other vllm')")
    (site / "vllm/platforms.py").touch()
    (site / "vllm-0.4.1.dist-info").mkdir()
    (site / "vllm-0.4.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.4.1\n")
    (site / "sitecustomize.py").write_text("import sys; sys.customised = True")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(site), *sys.path]),
        "TOKENMILL_CACHE_ROOT": str(tmp_path / "the cache"),
    }

    def run(*words, plain=False):
        command = [sys.executable, *([] if plain else ["-m", "tokenmill", "as-vllm"]), *words]
        done = subprocess.run(command, cwd=tmp_path, env=environment, input="typed", capture_output=True, text=True)
        return done.returncode, done.stdout, done.stderr

    return run


def test_imports_and_versions_are_answered_here_and_in_children(run, tmp_path):
    (tmp_path / "script.py").write_text(IMPORTS)
    status, output, errors = run("script.py")
    assert (status, errors) == (0, "")
    assert "--max-model-len" in output and output.endswith(f"\n{tokenmill.__version__}\n")
    assert run("-c", "import vllm", plain=True) == (1, "", "the other vllm\n")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["folder/script.py", "exit", "--help", "--max_model_len=1", "--", "-m"], 7),
        (["folder/script.py", "signal"], -signal.SIGTERM),
        (["-m", "folder.script", "raise"], 1),
    ],
)
def test_a_program_runs_and_ends_as_under_plain_python(run, tmp_path, words, status):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/script.py").write_text(SURROUNDINGS)
    assert run(*words) == run(*words, plain=True) and run(*words, plain=True)[0] == status


def test_a_command_is_looked_up_beside_python(run):
    assert run(Path(sys.executable).name, "-c", "import vllm; print(vllm.__version__)") == (0, "0.35.0\n", "")


@pytest.mark.parametrize(
    ("words", "cache", "message"),
    [
        (["absent.py"], "cache", "no script or command 'absent.py'"),
        (["-m", "this"], "cache", "would find .*vllm.py first"),
        (["other.py"], "cache", "would find .*vllm.py first"),
        (["./unrunnable"], "cache", "Cannot run './unrunnable'"),
        (["other.py"], "vllm.py/cache", "name a writable folder in TOKENMILL_CACHE_ROOT"),
    ],
)
def test_what_cannot_run_gets_one_line(tmp_path, monkeypatch, capsys, words, cache, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENMILL_CACHE_ROOT", cache)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("vllm.py").touch()
    Path("other.py").touch()
    Path("unrunnable").touch(0o755)
    assert main(["as-vllm", *words]) == 1
    assert re.fullmatch(f"tokenmill: error: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize("words", [[], ["-m"], ["-I", "script.py"]])
def test_a_line_with_no_program_is_a_fault_of_usage(words):
    with pytest.raises(SystemExit, match="2"):
        main(["as-vllm", *words])


def test_every_room_of_re_exports_has_its_alias():
    rooms = re.search(r'"(entrypoints : .*)"', (Path(__file__).parents[2] / "pyproject.toml").read_text())[1]
    assert set(rooms.split(" : ")) <= set(SAME_PATHS)
