import os
import subprocess
import sys

import pytest

from tokenmill.logs import logger, progress_bar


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
    assert "LOGGING_LEVEL" in stderr_of("import tokenmill.logs", VLLM_LOGGING_LEVEL="loud")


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
