from typing import NamedTuple

import pytest

from tests.cli.load.mock import Mock
from tests.server.running import strict_json
from tokenmill.cli.main import main


class Run(NamedTuple):
    status: int
    out: str
    err: str
    result: dict | None


@pytest.fixture
def mock():
    with Mock() as mock:
        yield mock


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `bench serve` in an empty folder. The result is that of result.json, if it was written."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def run(*flags):
        try:
            status = main(["bench", "serve", "--disable-tqdm", *map(str, flags)])
        except SystemExit as exit:
            status = exit.code
        path = tmp_path / "result.json"
        return Run(status, *capsys.readouterr(), strict_json(path.read_bytes()) if path.exists() else None)

    return run


@pytest.fixture
def bench(command, mock, model):
    """Three requests to the mock, one after another, unless the flags say otherwise."""
    usual = ("--port", mock.port, "--model", model, "--num-prompts", 3, "--max-concurrency", 1)
    return lambda *flags: command(*usual, "--result-filename", "result.json", *flags)
