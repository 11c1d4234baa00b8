"""A made-up machine: a folder that comes first in sys.path, and is all of PATH."""

import pytest

from tokenmill.cli.main import main
from tokenmill.config import host

TORCH = """
import types, warnings
__version__, version, _cards = {version!r}, types.SimpleNamespace(cuda={cuda!r}), {cards}
cuda = types.SimpleNamespace(
    is_available=lambda: {complaint!r} and warnings.warn({complaint!r}) or _cards > 0,
    device_count=lambda: _cards,
    get_device_properties=lambda _: types.SimpleNamespace(name="L4", major=8, minor=9, total_memory=22 << 30),
)
"""
NVIDIA_SMI = """
if [ $# = 0 ]; then echo "| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: 12.4 |"
else echo "550.54, NVIDIA L4"; echo "550.54, NVIDIA L4"; fi
"""


class Machine:
    def __init__(self, folder, capsys):
        self.folder, self._capsys = folder, capsys
        self.requires("torch>=2.6")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def program(self, name, script):
        self.write(name, f"#!/bin/sh\n{script}").chmod(0o755)

    def requires(self, *requirements):
        lines = ["Name: tokenmill", "Version: 0", *(f"Requires-Dist: {each}" for each in requirements)]
        self.write("tokenmill-0.dist-info/METADATA", "\n".join(lines))

    def torch(self, version="2.9.0", cuda="12.8", cards=0, complaint=""):
        self.write("torch.py", TORCH.format(version=version, cuda=cuda, cards=cards, complaint=complaint))

    def driver(self, script=NVIDIA_SMI):
        self.program("nvidia-smi", script)

    def doctor(self, *words):
        """For each topic, its lines without the topic."""
        self.exit_code, lines = main(["doctor", *map(str, words)]), {}
        for line in self._capsys.readouterr().out.splitlines():
            level, topic, text = line.split(maxsplit=2)
            lines[topic] = f"{lines.get(topic, '')}\n{level} {text}".lstrip()
        assert self.exit_code == any("PROBLEM " in text for text in lines.values())
        return lines


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    machine = Machine(tmp_path / "machine", capsys)
    monkeypatch.syspath_prepend(machine.folder)
    monkeypatch.setenv("PATH", str(machine.folder))
    monkeypatch.setenv("TOKENMILL_CACHE_ROOT", str(tmp_path / "kernels"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    for name in ("CUDA_VISIBLE_DEVICES", "CC", "TRITON_CACHE_DIR", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "_ROOT", machine.folder)
    return machine
