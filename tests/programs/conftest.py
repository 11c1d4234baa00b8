"""Other people's programs, unmodified, with their telemetry off and no host but this one in reach."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import downloaded
from tests.server.running import Server
from tokenmill.config.engine import resolve
from tokenmill.config.options import EngineArgs

OFFLINE = Path(__file__).parent / "offline"
SWITCHES = {
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1"),
    **dict.fromkeys(["HF_UPDATE_DOWNLOAD_COUNTS", "RAY_USAGE_STATS_ENABLED"], "0"),
    **dict.fromkeys(["LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"], "false"),
    **dict.fromkeys(["no_proxy", "NO_PROXY"], "*"),
    "WANDB_MODE": "disabled",
    "CUDA_VISIBLE_DEVICES": "",
}


@pytest.fixture(scope="session")
def folders():
    """The only downloads."""
    names = {"chat": "HuggingFaceTB/SmolLM2-135M-Instruct", "embedder": "sentence-transformers/all-MiniLM-L6-v2"}
    return {role: str(resolve(EngineArgs(downloaded(name))).files.folder) for role, name in names.items()}


@pytest.fixture(scope="session", autouse=True)
def refused_hosts(folders, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("programs")
    paths = {"REFUSED_HOSTS_FILE": "hosts", "TOKENMILL_CACHE_ROOT": "tokenmill", "HF_DATASETS_CACHE": "datasets"}
    runpy.run_path(str(OFFLINE / "sitecustomize.py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(OFFLINE)
        for name, value in (SWITCHES | {name: str(scratch / path) for name, path in paths.items()}).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        yield scratch / "hosts"


@pytest.fixture(autouse=True)
def no_other_host_is_tried(refused_hosts):
    yield
    assert not refused_hosts.exists(), refused_hosts.read_text()


@pytest.fixture(scope="session")
def serve(refused_hosts):
    return lambda *flags: Server(*flags, "--dtype", "float32", launcher=("-m", "tokenmill", "serve"))


@pytest.fixture(scope="session")
def chat_server(folders, serve):
    with serve(folders["chat"], "--served-model-name", "smol") as server:
        yield server


@pytest.fixture(scope="session")
def python(refused_hosts):
    def python(*words):
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]

    return python
