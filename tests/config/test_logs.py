import json
import os
import subprocess
import sys

import pytest

from tokenmill.logs import logger, progress_bar

REPORT = """
import sys
from tokenmill import logs
try:
    logs.report_configuration()
except ValueError as error:
    print("refused:", error, file=sys.stderr)
"""


def stderr_of(script, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TOKENMILL_", "VLLM_"))}
    environment |= variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == ""
    return result.stderr


@pytest.mark.parametrize(
    ("variables", "lines"),
    [
        ({}, ["tokenmill: ready", "tokenmill: warning: careful"]),
        ({"VLLM_LOGGING_LEVEL": "warning"}, ["tokenmill: warning: careful"]),
        ({"VLLM_LOGGING_LEVEL": "INFO", "TOKENMILL_LOGGING_LEVEL": "ERROR"}, []),
        ({"VLLM_CONFIGURE_LOGGING": "0"}, ["WARNING:tokenmill:careful"]),
    ],
)
def test_the_environment_decides_what_is_logged(variables, lines):
    script = """
import logging
from tokenmill.logs import logger
logging.basicConfig()
logger.info("ready")
logger.warning("careful")
"""
    assert stderr_of(script, **variables).splitlines() == lines


def test_an_unknown_level_is_reported():
    assert "LOGGING_LEVEL" in stderr_of(REPORT, VLLM_LOGGING_LEVEL="loud")
    assert stderr_of("import tokenmill.logs", VLLM_LOGGING_LEVEL="loud") == ""  # as in the engine's process


def test_a_logging_file_written_for_vllm_applies(tmp_path):
    config = {
        "version": 1,
        "formatters": {"f": {"class": "vllm.logging_utils.NewLineFormatter", "format": "%(fileinfo)s %(message)s"}},
        "handlers": {"h": {"class": "logging.StreamHandler", "formatter": "f"}},
        "loggers": {"vllm": {"handlers": ["h"], "level": "DEBUG", "propagate": False}},
    }
    (tmp_path / "log.json").write_text(json.dumps(config))
    output = stderr_of(f"{REPORT}logs.logger.debug('ready')", VLLM_LOGGING_CONFIG_PATH=str(tmp_path / "log.json"))
    assert output == "<string> ready\n"


@pytest.mark.parametrize("content", [None, "[]", '{"version": 1, "handlers": {"h": {"class": "no.Such"}}}'])
def test_a_logging_file_that_cannot_be_used_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "log.json").write_text(content)
    (line,) = stderr_of(REPORT, VLLM_LOGGING_CONFIG_PATH=str(tmp_path / "log.json")).splitlines()
    assert line.startswith("refused: TOKENMILL_LOGGING_CONFIG_PATH")


def test_a_users_text_cannot_add_lines_or_escapes(log_lines):
    logger.info("model %s", "a\nb\r\x1b[2J\u2028\ud800 é 100%s")
    assert log_lines == ["model a\\nb\\r\\x1b[2J\\u2028\\ud800 é 100%s"]


def test_a_bar_scales_bytes_and_can_be_silent(capsys):
    with progress_bar(total=3, description="Hidden", unit="it", enabled=False) as bar:
        bar.update(3)
    assert capsys.readouterr().err == ""
    with progress_bar(total=2_500_000, description="Loading", unit="B") as bar:
        bar.update(2_500_000)
    assert "2.50M/2.50M" in capsys.readouterr().err


def test_a_notebook_without_widgets_gets_a_text_bar_and_no_warning():
    script = """
import sys, types
shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules.update(IPython=types.SimpleNamespace(get_ipython=lambda: shell), ipywidgets=None)
from tokenmill.logs import progress_bar
with progress_bar(total=2, description="Generating", unit="it") as bar:
    bar.update(2)
"""
    output = stderr_of(script)
    assert "Generating: 100%" in output
    assert "Warning" not in output
