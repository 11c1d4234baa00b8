"""Run an unedited program with `import vllm` answered by Tokenmill."""

import argparse
import hashlib
import os
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tokenmill.config.environment import cache_root
from tokenmill.config.vllm_table import VLLM_RELEASE
from tokenmill.errors import TokenmillError

# A folder with these comes first on PYTHONPATH, where imports, look-ups of versions and child processes all find it.
_STAND_IN = {
    "vllm/__init__.py": "import sys as _sys\n\nfrom tokenmill.compat import alias as _alias\n\n"
    "_alias.install(_sys.modules[__name__])\n",
    f"vllm-{VLLM_RELEASE}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: vllm\nVersion: {VLLM_RELEASE}\n"
    "Summary: Tokenmill, standing in for vLLM under `tokenmill as-vllm`\n",
    f"vllm-{VLLM_RELEASE}.dist-info/top_level.txt": "vllm\n",
    "bin/vllm": f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tokenmill "$@"\n',
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (SCRIPT | -m MODULE | -c CODE | COMMAND) [ARGUMENT ...]"
    parser.epilog = "COMMAND is an installed one, such as lm_eval or torchrun. What follows is passed on as it is."


def read_words(words: Sequence[str], parser: argparse.ArgumentParser, flags: argparse.Namespace) -> argparse.Namespace:
    """All belong to the program, so they are neither respelt nor parsed."""
    program = list(words[1:] if words[:1] == ["--"] else words)
    if program[:1] in (["-h"], ["--help"]):
        parser.parse_args(program[:1])
    if program in ([], ["-m"], ["-c"]):
        parser.error("name a script, a module after -m, or a command")
    if program[0].startswith("-") and program[0] not in ("-m", "-c"):
        parser.error(f"{program[0]} is not known; Python's own flags go as in `tokenmill as-vllm python -u script.py`")
    flags.program = program
    return flags


def run(flags: argparse.Namespace) -> None:
    """The program takes this process's place, so that its signals and exit code are its own."""
    folder = _write_stand_in()
    environment = dict(os.environ)
    for name, first, unset in (("PYTHONPATH", folder, ""), ("PATH", folder / "bin", os.defpath)):
        environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name, unset)]))
    command = _command(flags.program, [folder / "bin", Path(sys.executable).parent, *os.get_exec_path()])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(command[0], command, environment)
    except OSError as error:
        raise TokenmillError(f"Cannot run {command[0]!r} ({error.strerror}); check its first line.") from None


def _command(program: list[str], command_folders: Sequence[str | Path]) -> list[str]:
    name, *arguments = program
    script = Path(name)
    if name in ("-m", "-c"):
        _refuse_shadow(Path())
    elif script.is_file() and (script.suffix == ".py" or not os.access(script, os.X_OK)):
        _refuse_shadow(script.resolve().parent)
    elif found := shutil.which(name, path=os.pathsep.join(map(str, command_folders))):
        return [found, *arguments]
    elif not os.path.lexists(name):
        raise TokenmillError(f"There is no script or command {name!r}; check the name, or put -m before a module's.")
    return [sys.executable, *program]


def _refuse_shadow(first_on_path: Path) -> None:
    for shadow in (first_on_path / "vllm" / "__init__.py", first_on_path / "vllm.py"):
        if shadow.is_file():
            raise TokenmillError(f"`import vllm` would find {shadow.absolute()} first; move it, or run from elsewhere.")


def _write_stand_in() -> Path:
    """Named after its contents and renamed into place, so that any number of programs may start at once."""
    name = hashlib.sha256(repr(_STAND_IN).encode()).hexdigest()[:16]
    try:
        folder = cache_root().expanduser().absolute() / "as-vllm" / name
        if os.pathsep in str(folder):
            raise OSError(f"PYTHONPATH cannot hold the {os.pathsep!r} in {folder}")
        for path, text in _STAND_IN.items():
            if not (file := folder / path).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    draft = Path(scratch, file.name)
                    draft.write_bytes(os.fsencode(text))
                    draft.chmod(0o755 if file.parent.name == "bin" else 0o644)
                    draft.replace(file)
    except (OSError, RuntimeError) as error:  # the latter where the user has no home
        raise TokenmillError(
            f"Cannot write the stand-in for vLLM ({error}); name a writable folder in TOKENMILL_CACHE_ROOT."
        ) from None
    return folder
