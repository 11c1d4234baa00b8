"""Which Python this is, and whether the shell's `python` and `tokenmill` are of the same environment."""

import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import tokenmill
from tokenmill.doctor.findings import Finding, problem

_TOPIC = "Python"
_SECONDS = 10
_FIRST_LINES = re.compile(r"""#!(?:/bin/sh\n'''exec' "?)?(/[^\n"]*/python[\d.]*)""")  # pip's, also for a long path


def check() -> Iterator[Finding]:
    yield Finding(_TOPIC, f"{platform.python_version()} at {sys.executable}, on {sys.platform} {platform.machine()}")
    yield Finding("Tokenmill", f"{tokenmill.__version__} in {Path(tokenmill.__file__).parent}")
    python, command = shutil.which("python") or shutil.which("python3"), shutil.which("tokenmill")
    if python is None or (of_python := _environment(python)) is None:
        return
    name, of_command = Path(python).name, command and _environment(_interpreter_of(command))
    if of_command and of_command != of_python:
        yield problem(
            _TOPIC,
            f"The command `tokenmill` is of the environment {of_command}, and `{name}` of {of_python}, so scripts and "
            f"pip see other packages than it does; activate the former, or run `{name} -m pip install` for Tokenmill "
            f"and then `{name} -m tokenmill`.",
        )
    elif of_python != Path(sys.prefix).resolve():
        text = f"`{name}` is of another environment than this one, {of_python}; run scripts with {sys.executable}."
        yield Finding(_TOPIC, text, "warning")


def _interpreter_of(script: str) -> str | None:
    """None for a shim, such as pyenv's, which chooses as it runs."""
    try:
        found = _FIRST_LINES.match(Path(script).read_text(errors="replace"))
    except OSError:
        return None
    return found[1] if found else None


def _environment(python: str | None) -> Path | None:
    if python is None:
        return None
    command = [python, "-I", "-c", "import sys; print(sys.prefix)"]
    try:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return Path(ran.stdout.strip()).resolve()
